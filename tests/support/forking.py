"""Starts the product's processes by forking one that has imported torch, which takes milliseconds and not seconds.

Each is still a process of its own, with the caller's pipes, environment and exit code. In its place the caller has a
small stand-in as its child, and the two live and die together. So its parent is not the caller.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from lowmem_ui import system

REAL_COMMAND = system.python_command
_ROOT = Path(__file__).parents[2]
_PRELOADED = (
    "lowmem_ui.worker.train.worker",
    "lowmem_ui.worker.export.check",
    "lowmem_ui.worker.export.gguf_export",
    "lowmem_ui.worker.gguf.describe",
    "lowmem_ui.worker.self_check",
    "lowmem_ui.data.prepare",
    "lowmem_ui.cli.commands",
    "bitsandbytes",
    "transformers.models.llama.modeling_llama",
    "transformers.tokenization_utils_tokenizers",
)
_STREAMS = ((0, "r", -1), (1, "w", -1), (2, "w", 1))
_STAND_IN = """
import json, os, signal, socket, sys
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"+"], [0, 1, 2])
server.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\\n")
answers = server.makefile()
pid = int(answers.readline())
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: os.kill(pid, number))
code = int(answers.readline() or -9)
if code < 0:
    if code != -9:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
"""


def _command(address):
    return lambda module: [sys.executable, "-S", "-I", "-c", _STAND_IN, address, module]


@contextlib.contextmanager
def serving(prepare=None):
    """Yields the server's process and a replacement for `system.python_command`.

    `prepare` names a module whose function `prepare` is called in each new process.
    """
    with tempfile.TemporaryDirectory() as folder:
        address = str(Path(folder, "socket"))
        command = [sys.executable, "-m", __name__, address, *filter(None, [prepare])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=_ROOT, env=system.child_environment(), **pipes) as server:
            assert server.stdout.readline() == b"listening\n"
            yield server, _command(address)


@contextlib.contextmanager
def quick_starts(prepare=None):
    with serving(prepare) as (server, command), mock.patch.object(system, "python_command", command):
        yield server


def _become(request, descriptors, prepare):
    (module, *arguments), environment, folder = request
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(number, mode, buffering, "utf-8", closefd=False) for number, mode, buffering in _STREAMS
    )
    os.chdir(folder)
    has_other_hub = environment.get("HF_ENDPOINT") != os.environ.get("HF_ENDPOINT")
    os.environ.clear()
    os.environ.update(environment)
    if has_other_hub:  # huggingface_hub read its address when it was imported, and would go past the test's stand-in.
        os.execv(sys.executable, [*REAL_COMMAND(module), *arguments])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv, code = [module, *arguments], 0
    try:
        prepare()
        sys.modules.pop(module, None)  # Or runpy warns that it has been imported before.
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def _serve(address, prepare=None):
    listener, children = socket.socket(socket.AF_UNIX), {}
    listener.bind(address)
    listener.listen(64)
    print("listening", flush=True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name in _PRELOADED:
        importlib.import_module(name)
    prepare = importlib.import_module(prepare).prepare if prepare else lambda: None
    system.python_command = _command(address)
    gc.freeze()
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *children], [], [], 0.02)[0]):
        for connection, pid in list(children.items()):
            if connection in ready:  # Its stand-in has been killed.
                os.kill(pid, signal.SIGKILL)
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(OSError), connection:
                    connection.sendall(f"{os.waitstatus_to_exitcode(ended[1])}\n".encode())
                del children[connection]
        if listener in ready:
            _accept(listener, children, prepare)
    for pid in children.values():
        os.kill(pid, signal.SIGKILL)


def _accept(listener, children, prepare):
    connection, descriptors = listener.accept()[0], []
    with contextlib.suppress(OSError, ValueError):  # The stand-in may have been killed already.
        descriptors = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile("rb") as lines:
            request = json.loads(lines.readline())
        if (pid := os.fork()) == 0:
            for each in (listener, connection, *children):
                each.close()
            _become(request, descriptors, prepare)
        children[connection] = pid
        connection.sendall(f"{pid}\n".encode())
    for descriptor in descriptors:
        os.close(descriptor)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
