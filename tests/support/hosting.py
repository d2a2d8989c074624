"""Runs host.py, the stand-in for text-generation-webui, in an environment that has only the host's old Gradio."""

import contextlib
import subprocess
import sys
import venv

import filelock

from tests.support.commands import ROOT
from tests.support.programs import free_port

HOSTS_OWN_REQUESTS = ("https://cdnjs.cloudflare.com/ajax/libs/iframe-resizer/", "https://fonts.g")
_PINS = [
    "gradio==4.37.2",
    "huggingface-hub<1",
    "fastapi==0.112.4",
    "pydantic==2.10.6",
    "audioop-lts; python_version>'3.12'",
]


def python_in(folder):
    """Make the environment, unless another process of the tests has."""
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            venv.create(folder, with_pip=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *_PINS], check=True)
            (folder / "installed").touch()
    return python


@contextlib.contextmanager
def hosting(python, folder, *flags, port=None):
    port = port or free_port()
    command = [python, "-I", ROOT / "tests/support/host.py", folder, str(port), *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", cwd=folder) as host:

        def restart():
            print(file=host.stdin, flush=True)
            assert "ready\n" in host.stdout

        try:
            assert "ready\n" in host.stdout
            yield f"http://127.0.0.1:{port}/", restart
        finally:
            host.terminate()
