"""Paging and searching through all the examples, and through those that are skipped, cut or longest."""

from collections.abc import Iterator
from functools import partial

import gradio as gr

from lowmem_ui.ui.drawing import planning
from lowmem_ui.ui.drawing.html import busy
from lowmem_ui.ui.train.inputs import FormInputs
from lowmem_ui.ui.wiring import Page, Values

_KINDS = [("All", "all"), ("Longest", "longest"), ("Cut", "cut"), ("Skipped", "skipped")]


class RowsPanel:
    def __init__(self, page: Page, inputs: FormInputs) -> None:
        self._page, self._inputs = page, inputs
        with gr.Accordion("Look at any row", open=False):
            self._search = gr.Textbox(
                label="Search the data", placeholder="Words, or a place such as line 12", max_lines=1
            )
            self._only = gr.Radio(_KINDS, value="all", label="Which rows", show_label=False)
            with gr.Row():
                self._steps = {
                    step: gr.Button(title, size="sm", min_width=100)
                    for step, title in ((0, "Show the rows"), (-1, "Previous ten"), (1, "Next ten"))
                }
            self._rows = gr.HTML(elem_id="lowmem-rows")
        self._number = gr.State(0)  # The page that is shown.
        self.outputs = [self._rows, self._number]

    def emptied(self) -> Values:
        return {self._rows: "", self._number: 0}

    def wire(self) -> None:
        inputs = [*self._inputs.all, self._search, self._only, self._number]
        for step, button in self._steps.items():
            triggers = [button.click] if step else [button.click, self._search.submit, self._only.input]
            self._page.on(triggers, partial(self._show, step), inputs, self.outputs, self._rows, concurrency_limit=1)

    def _show(self, step: int, values: Values) -> Iterator[Values]:
        api = self._page.api
        yield {self._rows: busy("Looking. The first time, all the data is read...")}
        arguments, number = self._inputs.read(values).arguments(api), values[self._number] + step if step else 1
        found = api.rows_of(arguments, values[self._search], values[self._only], number)
        yield {self._rows: planning.found_rows(found), self._number: found["page"]}
