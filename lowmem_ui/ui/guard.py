"""Keeps other web sites, open in the same browser, from driving the app, and keeps it from serving files."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowmem_ui.ui import compat

LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass
class Guard:
    app: ASGIApp
    any_host: bool  # If False, the Host header must be a loopback name, which stops DNS rebinding by another site.
    may_be_framed: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start" and not self.may_be_framed:
                MutableHeaders(scope=message)["X-Frame-Options"] = "DENY"
            await send(message)

        if scope["type"] == "lifespan" or self._allows(scope):
            await self.app(scope, receive, send_unframed)
        else:
            await PlainTextResponse("Only the page itself may ask for this.", 403)(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if compat.FILE_ROUTE.search(scope["path"]) or not (self.any_host or urlsplit(f"//{host}").hostname in LOOPBACK):
            return False
        if scope.get("method") == "GET" and headers.get("sec-fetch-mode") == "navigate":
            return True
        if "sec-fetch-site" in headers:
            return headers["sec-fetch-site"] in ("same-origin", "none")
        return "origin" not in headers or urlsplit(headers["origin"]).netloc in (host, headers.get("x-forwarded-host"))
