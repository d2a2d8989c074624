"""The real llama.cpp and the real Ollama, where they are on PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest
import torch

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama on PATH")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=600, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout.decode(errors="replace")


def llama_tokens(path, text, *flags):
    (prompt := path.with_name("prompt.txt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable", *flags))


def llama_logits(path, text, *flags):
    """The ids that llama.cpp makes of `text`, and its logits after the last."""
    out = path.with_name("logits")
    options = ["--no-warmup", "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", *flags]
    run("llama-debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", out, *options)
    ids = np.fromfile(out / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return torch.from_numpy(ids).long(), torch.from_numpy(np.fromfile(out / f"llamacpp-{path.stem}.bin", np.float32))


def llama_prompt(path, messages):
    """The prompt that llama.cpp's server builds from the file's own template."""
    url, opener = (
        f"http://127.0.0.1:{(port := free_port())}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    command = ["llama-server", "-m", str(path), "--port", str(port), "--jinja", "--no-warmup", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(OSError), opener.open(f"{url}/health"):
                    break
                time.sleep(0.2)
            with opener.open(f"{url}/apply-template", json.dumps({"messages": messages}).encode()) as response:
                return json.load(response)["prompt"]
        finally:
            server.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def private_ollama(folder):
    """Serves on loopback with a store of its own, and points the `ollama` command at it."""
    settings = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment = {**os.environ, **settings, "HOME": str(folder)}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OLLAMA_HOST", settings["OLLAMA_HOST"])
        try:
            while subprocess.run(["ollama", "list"], capture_output=True).returncode:
                assert server.poll() is None
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def ollama_chat(model, messages, **fields):
    body = json.dumps({"model": model, "messages": messages, "stream": False, "keep_alive": 0, **fields}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{os.environ['OLLAMA_HOST']}/api/chat", body, timeout=300) as response:
        return json.load(response)
