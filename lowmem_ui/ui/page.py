"""The whole page: the memory gauge and any unfinished run, above four tabs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.chat_tab import ChatTab
from lowmem_ui.ui.checkup_panel import add_checkup
from lowmem_ui.ui.drawing import machine
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.export_tab import ExportTab
from lowmem_ui.ui.runs_tab import RunsTab
from lowmem_ui.ui.train_tab import TrainTab
from lowmem_ui.ui.wiring import Host, Page, Values, visible_if

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import PageApi
    from lowmem_ui.runs.status import RunSummary

CSS, _SCRIPT = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("style.css", "page.js"))
_AWAY = "The app is not answering. Runs go on without it, and this page comes back by itself when it does."


def build(api: PageApi, blocks: Any, host: Host | None = None) -> None:
    with gr.Column(elem_id="lowmem"):
        page = Page(api, blocks, host)
        gr.HTML(
            "<div class='lowmem-title'><h1>lowmem_ui</h1><span>Fine-tune a model that is larger than your memory</span>"
            f"</div><div class='lowmem-away-note'>{message(_AWAY, 'warning')}</div>"
        )
        top = _Top(page)
        with gr.Tabs(elem_id="lowmem-tabs") as tabs:
            train, runs, chat, export = TrainTab(page), RunsTab(page), ChatTab(page), ExportTab(page)
        add_checkup(page)

        def show_run(folder: str) -> Values:
            return {tabs: gr.update(selected="runs"), **runs.choose(folder)}

        train.wire(show_run, [tabs, *runs.chosen_parts], tabs, runs.train_more)
        top.wire(show_run, [tabs, *runs.chosen_parts])
        runs.wire(tabs, {"chat": chat.source, "export": export.source})
        chat.wire(tabs, export)
        export.wire()
        page.start_polling(_SCRIPT)


class _Top:
    """The gauge and the banner about an unfinished run, which stay in view above the tabs."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._gauge = gr.HTML(elem_id="lowmem-gauge")
        with gr.Row(visible=False, elem_classes="lowmem-banner") as self._banner:
            self._text = gr.HTML(elem_id="lowmem-unfinished")
            self._button = gr.Button("Resume", size="sm", scale=0, min_width=120, elem_id="lowmem-banner-button")
        self._message = gr.HTML()

    def wire(self, show_run: Any, outputs: list[Any]) -> None:
        page = self._page

        def draw(_: Values) -> Values:
            run, wait = self._unfinished(), page.api.hub_wait()
            return {
                self._gauge: machine.gauge(page.api.gauge()) + message(wait and f"{wait}...", "warning"),
                self._banner: visible_if(run),
                self._text: machine.unfinished(run) if run else "",
                self._button: "Watch" if run and _is_working(run) else "Resume",
            }

        def go_on(_: Values) -> Values:
            if (run := self._unfinished()) and not _is_working(run):
                page.api.resume(run["folder"])
            return {self._message: "", **(show_run(run["folder"]) if run else {})}

        page.live(draw, [self._banner, self._text, self._button], self._gauge)
        page.on(self._button.click, go_on, [], outputs, self._message)

    def _unfinished(self) -> RunSummary | None:
        runs = [run for run in self._page.api.summaries() if run["state"] != "finished"]
        return max(runs, key=lambda run: (run["is_live"], run["state"] != "queued"), default=None)


def _is_working(run: RunSummary) -> bool:
    return bool(run["is_live"] and not run["is_paused"])
