"""The buttons that start a run or a trial, and the offer to unload a host's model first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.drawing.html import busy, message
from lowmem_ui.ui.train.form import Form
from lowmem_ui.ui.wiring import Page, Values, visible_if

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import Glance

_CHECKING = busy("Checking the model and reading the data. The first time with a model, this takes half a minute...")


class StartPanel:
    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Row():
            self._start = gr.Button("Start", variant="primary", scale=2, min_width=140, elem_classes="lowmem-starts")
            self._try = gr.Button("Try a few steps", min_width=140)
            self._cancel = gr.Button("Cancel the trial", visible=False, min_width=140)
        self.message = gr.HTML(elem_id="lowmem-start-message")
        with gr.Row(visible=False, elem_classes="lowmem-banner") as self._occupied:
            self._occupant = gr.HTML()
            self._unload = gr.Button("Unload it", size="sm", scale=0, min_width=120)
        self._trial = gr.State(None)  # The folder of the trial that is running.
        self.tried = gr.State(None)  # The form of the last trial, and what was measured.
        # The run's folder for each command, so that a second click on Start shows the first click's run.
        self._started: dict[str, str] = {}

    def wire(
        self,
        read: Callable[[Values], Form],
        inputs: list[Any],
        show_run: Callable[[str], Values],
        run_parts: list[Any],
    ) -> list[Any]:
        """Attach the handlers, and return the events after which the same form may have another plan."""
        page, api = self._page, self._page.api

        def start(values: Values) -> Iterator[Values]:
            yield {self.message: _CHECKING}
            arguments = read(values).arguments(api)
            folder = self._started.get(command := api.command_line(arguments), "")
            if not any(run["folder"] == folder and run["is_live"] for run in api.summaries()):
                folder = self._started[command] = api.train(**arguments)
            yield {self.message: "", **show_run(folder)}

        def try_steps(values: Values) -> Iterator[Values]:
            yield {self.message: _CHECKING}
            form, measured, activity = read(values), None, None
            for trial in api.trial(**form.arguments(api)):
                if trial["activity"] != activity:
                    text = busy(f"Trial: {trial['activity']}")
                    yield {self.message: text, self._trial: trial["folder"], self._cancel: visible_if(True)}
                measured, activity = trial["measured"], trial["activity"]
            yield {self.message: "", self.tried: measured and (form, measured)}

        # Only one call runs at a time, so that Start in a second browser tab finds the first one's run.
        page.on(self._start.click, start, inputs, run_parts, self.message, concurrency_limit=1, then_poll=True)
        tried = page.on(self._try.click, try_steps, inputs, [self._trial, self.tried, self._cancel], self.message)
        page.on(self._cancel.click, self._cancel_trial, [self._trial], [], self.message)
        page.live(self._draw_occupant, [self._occupied, self._occupant], self._occupant)
        return [
            page.on(tried.then, lambda _: {self._cancel: visible_if(False)}, [], [self._cancel], self.message).then,
            page.on(self._unload.click, self._unload_host, [], [], self.message, then_poll=True).then,
        ]

    def _cancel_trial(self, values: Values) -> Iterator[Values]:
        self._page.api.stop(values[self._trial], force=True)
        yield {self.message: ""}

    def _draw_occupant(self, *_: Values | Glance) -> Values:
        name = self._page.host and self._page.host.loaded_model()
        text = f"The host has {name} loaded, which takes memory that a run could use." if name else ""
        return {self._occupied: visible_if(name), self._occupant: message(text, "warning")}

    def _unload_host(self, _: Values) -> Iterator[Values]:
        assert self._page.host
        yield {self.message: busy("Unloading, once the host has finished any answer...")}
        self._page.host.unload_model()
        yield {self.message: ""}
