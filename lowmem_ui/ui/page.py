"""The whole page: the memory gauge and any unfinished run, above four tabs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.banner import Banner
from lowmem_ui.ui.browser_side import BrowserSide
from lowmem_ui.ui.chat.tab import ChatTab
from lowmem_ui.ui.checkup_panel import add_checkup
from lowmem_ui.ui.drawing import machine
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.export.tab import ExportTab
from lowmem_ui.ui.runs.tab import RunsTab
from lowmem_ui.ui.train.tab import TrainTab
from lowmem_ui.ui.wiring import Host, Page, Values

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import Glance, PageApi

CSS = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
_AWAY = "The app is not answering. Runs go on without it, and this page comes back by itself when it does."


def build(api: PageApi, blocks: Any, host: Host | None = None, *, is_local: bool = False) -> None:
    with gr.Column(elem_id="lowmem"):
        page = Page(api, blocks, host, is_local=is_local)
        gr.HTML(
            "<div class='lowmem-title'><h1>lowmem_ui</h1><span>Fine-tune a model that is larger than your memory</span>"
            f"</div><div class='lowmem-away-note'>{message(_AWAY, 'warning')}</div>"
        )
        gauge, banner = gr.HTML(elem_id="lowmem-gauge"), Banner(page)
        with gr.Tabs(elem_id="lowmem-tabs") as tabs:
            train, runs, chat, export = TrainTab(page), RunsTab(page), ChatTab(page), ExportTab(page)
        add_checkup(page)

        def draw_gauge(_: Values, glance: Glance) -> Values:
            wait = glance["hub_wait"]
            return {gauge: machine.gauge(glance["gauge"]) + message(wait and f"{wait}...", "warning")}

        def show_run(folder: str) -> Values:
            return {tabs: gr.update(selected="runs"), **runs.choose(folder)}

        page.live(draw_gauge, [], gauge)
        train.wire(show_run, [tabs, *runs.chosen_parts], tabs, runs.train_more)
        banner.wire(show_run, [tabs, *runs.chosen_parts])
        runs.wire(tabs, {"chat": chat.source, "export": export.source})
        chat.wire(tabs, export)
        export.wire()
        BrowserSide(page, gauge)
