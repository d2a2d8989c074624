"""The whole page: the gauge, a panel to start a run and a panel to watch one."""

from pathlib import Path
from typing import Any

import gradio as gr

from lowmem_ui.ui import drawing
from lowmem_ui.ui.run_panel import RunPanel
from lowmem_ui.ui.train_panel import TrainPanel
from lowmem_ui.ui.wiring import QUIETLY

CSS = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
# Gradio's own timers hold a connection for each browser tab, and hang the page once there are a few.
_START_POLLING = """() => {
    window.lowmemPoll ??= setInterval(() => {
        const button = document.getElementById("lowmem-poll");
        if (!document.hidden && button?.parentElement.offsetParent) button.click();
    }, 1000);
}"""


def build(api: Any, blocks: Any) -> None:
    with gr.Column(elem_id="lowmem"):
        gr.HTML("<h1>lowmem_ui</h1><p class='lowmem-quiet'>Fine-tune a model that is larger than your memory.</p>")
        gauge = gr.HTML(elem_id="lowmem-gauge")
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                train = TrainPanel(api)
            with gr.Column(scale=3, min_width=320):
                run = RunPanel(api)
        poll = gr.Button("Refresh", elem_id="lowmem-poll")

    def refresh(folder: str | None) -> list[Any]:
        return [drawing.gauge(api.gauge()), *run.view(folder)]

    live = {"fn": refresh, "inputs": [run.choice], "outputs": [gauge, *run.live_parts], **QUIETLY}
    poll.click(**live)
    run.choice.change(**live)
    train.wire(blocks, run)
    run.wire(blocks)
    blocks.load(**live)
    blocks.load(None, js=_START_POLLING, api_name=False)
