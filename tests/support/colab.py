"""Stand-ins for Colab: a Jupyter kernel that has `google.colab`, and the proxy through which a browser reaches it."""

import contextlib
import http.client
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import ModuleType, SimpleNamespace

KERNEL = [sys.executable, "-c", f"import {__name__} as colab; colab.serve_kernel()", "-f", "{connection_file}"]
CELL_OUTPUT = "/cell-output"  # The proxy serves an empty page here, in which a test runs a cell's script.
# A test sets these from a cell. `drive` is the folder that stands for the cloud, and a failure is raised when asked.
account = SimpleNamespace(drive=None, mount_failure=None, secret=None, secret_failure=None)


class Error(Exception):
    pass


class MessageError(Error):
    """The browser answered a request with an error, as it does when the user closes Drive's dialog."""


class SecretNotFoundError(Error):
    pass


class NotebookAccessError(Error):
    pass


class TimeoutException(Error):
    pass


def _mount(mountpoint):
    place = Path(mountpoint)
    if account.mount_failure:
        raise account.mount_failure
    if not place.is_symlink():
        if place.exists():
            place.rmdir()  # Colab, too, refuses a folder that something has been written to.
        place.symlink_to(account.drive)


def _get_secret(key):
    if account.secret_failure:
        raise account.secret_failure
    if key != "HF_TOKEN" or account.secret is None:
        raise SecretNotFoundError(key)
    return account.secret


def serve_kernel():
    from ipykernel.ipkernel import IPythonKernel
    from ipykernel.kernelapp import IPKernelApp
    from ipykernel.zmqshell import ZMQInteractiveShell

    errors = {each.__name__: each for each in (SecretNotFoundError, NotebookAccessError, TimeoutException)}
    for name, contents in {
        "google": {},
        "google.colab": {},
        "google.colab.drive": {"mount": _mount},
        "google.colab.errors": {"Error": Error},
        "google.colab.userdata": {"get": _get_secret, **errors},
    }.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)

    class Kernel(IPythonKernel):
        # Gradio and the Hub's library know Colab by the module of its shell's class.
        shell_class = type("Shell", (ZMQInteractiveShell,), {"__module__": "google.colab._shell"})

    IPKernelApp.launch_instance(kernel_class=Kernel)


@contextlib.contextmanager
def proxy_to(port, *, names_public_host=False):
    """Yields the address of a proxy that, like Colab's, gives the machine's internal name as the Host."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == CELL_OUTPUT:
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<link rel=icon href=data:,><body>")
                return
            headers = {name.lower(): value for name, value in self.headers.items()}
            if names_public_host:
                headers |= {"x-forwarded-host": headers["host"], "x-forwarded-proto": "http"}
            headers |= {"host": "runtime.colab.invalid:8007", "x-forwarded-for": "127.0.0.1"}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            with (
                contextlib.suppress(OSError, http.client.HTTPException),  # Either end may go away in mid-stream.
                contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as app,
            ):
                app.request(self.command, self.path, body, headers)
                answer = app.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() not in ("connection", "transfer-encoding"):
                        self.send_header(name, value)
                self.end_headers()
                while piece := answer.read1():
                    self.wfile.write(piece)

        do_POST = do_GET

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 64

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/"
        finally:
            proxy.shutdown()
