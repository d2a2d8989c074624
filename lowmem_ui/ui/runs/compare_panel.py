"""The panel that compares the loss curves and settings of several runs."""

from typing import Any

import gradio as gr

from lowmem_ui.ui.drawing import comparison
from lowmem_ui.ui.drawing.html import quiet
from lowmem_ui.ui.wiring import Page, Values

_HINT = quiet("Choose two runs or more.")


class ComparePanel:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Accordion("Compare runs", open=False):
            self._choice = gr.Dropdown(
                [],
                value=[],
                label="Runs to compare",
                multiselect=True,
                max_choices=comparison.MOST_RUNS,
                elem_id="lowmem-compared",
            )
            self._drawing = gr.HTML(_HINT, elem_id="lowmem-comparison")

    def wire(self, shown: list[Any]) -> None:
        """Attach the panel's handlers. `shown` lists the events on which the panel comes into view."""
        self._page.on(shown, self._offer, [self._choice], [self._choice], self._drawing)
        self._page.on([self._choice.input, *shown], self._draw, [self._choice], [], self._drawing)

    def _offer(self, values: Values) -> Values:
        runs = {run["folder"]: run["name"] for run in self._page.api.summaries()}
        chosen = [folder for folder in values[self._choice] or [] if folder in runs]
        return {self._choice: gr.update(choices=[(name, folder) for folder, name in runs.items()], value=chosen)}

    def _draw(self, values: Values) -> Values:
        known = {run["folder"] for run in self._page.api.summaries()}
        chosen = [folder for folder in values[self._choice] or [] if folder in known]
        return {self._drawing: comparison.comparison(self._page.api.compare(chosen)) if len(chosen) > 1 else _HINT}
