"""The button that checks the machine, and its report."""

from collections.abc import Iterator

import gradio as gr

from lowmem_ui.ui.drawing import machine
from lowmem_ui.ui.drawing.html import quiet
from lowmem_ui.ui.wiring import Page, Values

_WHAT_IT_DOES = (
    "A tiny model trains, runs out of memory, saves, resumes and exports on this machine. "
    "It takes about a minute, and downloads nothing."
)


def add_checkup(page: Page) -> None:
    with gr.Accordion("Is something not working?", open=False):
        gr.HTML(quiet(_WHAT_IT_DOES))
        button = gr.Button("Check this machine", size="sm")
        report = gr.HTML(elem_id="lowmem-checkup")

    def check(_: Values) -> Iterator[Values]:
        for checkup in page.api.check_machine():
            yield {report: machine.checkup(checkup)}

    page.on(button.click, check, [], [], report, concurrency_limit=1)
