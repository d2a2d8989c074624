"""The banner above the tabs, about the run that is training or that ended unfinished most recently."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.drawing import machine
from lowmem_ui.ui.wiring import Page, Values, visible_if

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import Glance
    from lowmem_ui.runs.listing import RunSummary

_DISMISSED = "banner dismissed at"


def foremost(runs: list[RunSummary]) -> list[RunSummary]:
    """Sort runs by their claim to attention: training, then queued, then paused, then by when they ended."""
    return sorted(
        runs,
        key=lambda run: (_is_working(run), run["is_live"], run["state"] != "queued", run["active_at"]),
        reverse=True,
    )


def _is_working(run: RunSummary) -> bool:
    return run["is_live"] and not run["is_paused"]


class Banner:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Row(visible=False, elem_classes="lowmem-banner") as self._row:
            self._text = gr.HTML(elem_id="lowmem-unfinished")
            self._button = gr.Button(
                "Resume",
                size="sm",
                scale=0,
                min_width=120,
                elem_id="lowmem-banner-button",
                elem_classes="lowmem-starts",
            )
            self._dismiss = gr.Button("Dismiss", size="sm", scale=0, min_width=100)
        self._message = gr.HTML()
        self._shown = gr.State(None)  # The folder of the run that the banner names, and whether it offers to resume it.

    def wire(self, show_run: Callable[[str], Values], run_parts: list[Any]) -> None:
        page = self._page

        def go_on(values: Values) -> Iterator[Values]:
            folder, offers_resume = values[self._shown]
            yield {self._message: "", **show_run(folder)}
            if offers_resume:
                page.api.resume(folder)

        def dismiss(_: Values) -> Values:
            page.api.remember(_DISMISSED, time.time())
            return {self._message: ""}

        page.live(self._draw, [self._row, self._button, self._dismiss, self._shown], self._text)
        page.on(self._button.click, go_on, [self._shown], run_parts, self._message, then_poll=True)
        page.on(self._dismiss.click, dismiss, [], [], self._message, then_poll=True)

    def _draw(self, _: Values, glance: Glance) -> Values:
        dismissed_at = self._page.api.remembered(_DISMISSED) or 0
        unfinished = [run for run in glance["runs"] if run["state"] != "finished"]
        if not (runs := foremost([run for run in unfinished if run["is_live"] or run["active_at"] > dismissed_at])):
            return {self._row: visible_if(False), self._text: ""}
        run = runs[0]
        return {
            self._row: visible_if(True),
            self._text: machine.unfinished(run),
            self._button: "Watch" if _is_working(run) else "Resume",
            self._dismiss: visible_if(not run["is_live"]),
            self._shown: (run["folder"], not _is_working(run)),
        }
