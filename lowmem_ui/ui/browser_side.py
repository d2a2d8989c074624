"""Loads the scripts in browser/, and answers the requests that they make past Gradio."""

from __future__ import annotations

import json
import math
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from lowmem_ui.ui import compat
from lowmem_ui.ui.banner import foremost
from lowmem_ui.ui.drawing import browsing
from lowmem_ui.ui.drawing import run as drawing
from lowmem_ui.ui.wiring import PRIVATELY, Page, Values

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import Glance

_FRESH_SECONDS = 3  # The pulse makes do with what a poll has read this recently.
_NUM_ANNOUNCED = 20


class BrowserSide:
    """Its routes lie under a secret link. Only the page is told the link, so they are as private as the page."""

    def __init__(self, page: Page, problem: Any) -> None:
        self._page, link = page, f"lowmem-{secrets.token_urlsafe()}"
        self._latest: Glance | None = None
        self._read_at = -math.inf
        self._routes = [Route(f"/{link}/pulse", self._pulse)]
        if page.is_local:
            self._routes.append(Route(f"/{link}/browse", self._browse))
        page.add_poll(self._glance)
        scripts = (path.read_text("utf-8") for path in sorted(Path(__file__).with_name("browser").glob("*.js")))
        calls = "".join(f"({script})('{link}');" for script in scripts)
        page.on(page.blocks.load, self._add_routes, [], [], problem).then(
            None, js=f"() => {{ if (!window.lowmemPoll) {{ {calls} }} }}", **PRIVATELY
        )

    def _add_routes(self, _: Values) -> Values:
        for route in self._routes:
            compat.add_route(self._page.blocks, route)
        return {}

    def _glance(self) -> Glance:
        self._latest, self._read_at = self._page.api.glance(), time.monotonic()
        return self._latest

    def _pulse(self, _: Request) -> Response:
        is_fresh = self._latest and time.monotonic() - self._read_at < _FRESH_SECONDS
        runs = self._latest["runs"] if self._latest and is_fresh else self._glance()["runs"]
        news = [drawing.news(run) for run in foremost(runs)[:_NUM_ANNOUNCED]]
        return Response(json.dumps(news), media_type="application/json")

    def _browse(self, request: Request) -> Response:
        wanted: Any = request.query_params["wanted"]
        html = browsing.dialog(self._page.api.browse(request.query_params["place"], wanted), wanted)
        return HTMLResponse(html.encode(errors="replace"))  # On Linux a file's name need not be text.
