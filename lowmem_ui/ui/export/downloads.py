"""Links that send an export as a zip. Gradio's own downloads would first copy it, and serve any path in its cache."""

import secrets
from pathlib import PurePath
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from lowmem_ui.errors import InputError
from lowmem_ui.ui import compat
from lowmem_ui.ui.wiring import Page


class Downloads:
    """Serves exports at secret links. Only the page is told a link, so it is as private as the page under any login."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._secrets: dict[str, str] = {}
        self._route = Route("/lowmem-download/{secret}", self._send)

    def link(self, folder: str) -> str:
        compat.add_route(self._page.blocks, self._route)
        return f"lowmem-download/{self._secrets.setdefault(folder, secrets.token_urlsafe())}"

    def _send(self, request: Request) -> Response:
        for folder, secret in list(self._secrets.items()):
            if secrets.compare_digest(secret.encode(), request.path_params["secret"].encode()):
                headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(PurePath(folder).name)}.zip"}
                try:
                    return StreamingResponse(
                        self._page.api.archive(folder), headers=headers, media_type="application/zip"
                    )
                except InputError as error:
                    return PlainTextResponse(str(error), 409)
        return PlainTextResponse("This link is out of date. Reload the page.", 404)
