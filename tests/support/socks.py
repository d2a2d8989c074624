"""A SOCKS 5 proxy on loopback, which passes every connection on to one server there."""

import contextlib
import socket
import socketserver
import threading


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        client.recv(client.recv(2)[1])  # The ways to sign in that the client offers.
        client.sendall(b"\x05\x00")
        self.server.requests.append(client.recv(300))
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        with socket.create_connection(self.server.target) as server:
            threading.Thread(target=_pass_on, args=[client, server], daemon=True).start()
            _pass_on(server, client)


def _pass_on(source, target):
    with contextlib.suppress(OSError):
        while chunk := source.recv(2**16):
            target.sendall(chunk)


@contextlib.contextmanager
def socks_proxy(target_port):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.daemon_threads, proxy.target, proxy.requests = True, ("127.0.0.1", target_port), []
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()
