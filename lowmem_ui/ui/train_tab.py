"""The Train tab: the model, data and goal on one side; the plan, the Start button and the preview on the other."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from lowmem_ui.errors import InputError
from lowmem_ui.ui.data_form import DataForm
from lowmem_ui.ui.drawing import planning
from lowmem_ui.ui.drawing.html import heading, message
from lowmem_ui.ui.model_form import FIRST_MODEL, ModelForm
from lowmem_ui.ui.settings_form import FIRST_GOAL, SettingsForm
from lowmem_ui.ui.wiring import Page, Values, visible_if

_WORKING = message("Working out the plan...")
_CHECKING = "Checking the model and reading the data. The first time with a model, this takes half a minute..."


class TrainTab:
    def __init__(self, page: Page) -> None:
        self._page, fields = page, page.api.fields()
        with gr.Tab("Train", id="train"), gr.Row():
            with gr.Column(min_width=320):
                self._model, self._data, self._settings = (
                    ModelForm(page),
                    DataForm(page, fields),
                    SettingsForm(page, fields),
                )
            with gr.Column(min_width=320, elem_id="lowmem-verdict"):
                gr.HTML(heading("Plan"))
                self._plan = gr.HTML(_WORKING, elem_id="lowmem-plan")
                with gr.Row(visible=False, elem_classes="lowmem-banner") as self._occupied:
                    self._occupant = gr.HTML()
                    self._unload = gr.Button("Unload it", size="sm", scale=0, min_width=120)
                with gr.Row():
                    self._start = gr.Button("Start", variant="primary", scale=2, min_width=140)
                    self._try = gr.Button("Try a few steps", min_width=140)
                    self._cancel = gr.Button("Cancel the trial", visible=False, min_width=140)
                self._message = gr.HTML(elem_id="lowmem-start-message")
                with gr.Accordion("The same on the command line", open=False):
                    self._command = gr.HTML(elem_id="lowmem-command")
                self._preview = gr.HTML(elem_id="lowmem-preview")
                self._trial, self._planned = gr.State(None), gr.State(None)
        # The run folder for each request, so that a second click on Start shows the first click's run.
        self._started: dict[str, str] = {}
        self._form = [self._model.model, *self._data.inputs, *self._settings.inputs]

    def wire(self, show_run: Callable[[str], Values], run_parts: list[Any], tabs: Any, train_more: Any) -> None:
        page = self._page
        parts = [*self._model.loaded_parts, *self._data.loaded_parts, *self._settings.loaded_parts]
        loaded = page.on(page.blocks.load, self._restore, [], parts, self._message)

        def go_on(values: Values) -> Values:
            return {
                tabs: gr.update(selected="train"),
                **self._loaded(*page.api.continuation_settings(values[page.run], FIRST_GOAL)),
            }

        continued = page.on(train_more.click, go_on, [], [tabs, *parts], self._message)
        changes = [
            *self._model.wire(),
            *self._data.wire([loaded.then, continued.then], {self._plan: _WORKING, self._preview: ""}),
            *self._settings.wire(self._data),
        ]
        if page.host:
            page.live(self._draw_occupant, [self._occupied, self._occupant], self._occupant)
            changes.append(page.on(self._unload.click, self._unload_host, [], [], self._message).then)
        shown = [self._preview, self._command, self._model.gate, self._data.mapping, self._planned]
        page.on_latest(changes, self._show_plan, [*self._form, self._planned], shown, self._plan)

        def start(values: Values) -> Iterator[Values]:
            yield {self._message: message(_CHECKING)}
            name, (model, sources, settings) = values[self._settings.name].strip(), self._chosen(values)
            request = repr((name, model, sources, settings))
            folder = self._started.get(request, "")
            if not any(run["folder"] == folder and run["is_live"] for run in page.api.summaries()):
                path = page.api.run_path(name) if name else None
                folder = self._started[request] = page.api.train(model, sources, path, **settings)
            yield {self._message: "", **show_run(folder)}

        # Only one call runs at a time, so that Start in a second browser tab finds the first one's run.
        page.on(self._start.click, start, self._form, run_parts, self._message, concurrency_limit=1)
        tried = page.on(
            self._try.click, self._run_trial, self._form, [self._plan, self._trial, self._cancel], self._message
        )
        page.on(tried.then, lambda _: {self._cancel: visible_if(False)}, [], [self._cancel], self._message)
        page.on(self._cancel.click, self._cancel_trial, [self._trial], [], self._message)

    def _chosen(self, values: Values) -> tuple[str, list[str], dict[str, Any]]:
        settings = self._settings.settings(values) | self._data.settings(values)
        return values[self._model.model], self._data.sources(values), settings

    def _restore(self, _: Values) -> Values:
        return self._loaded(*self._page.api.remembered("form") or (FIRST_MODEL, [self._data.sample()], {}))

    def _loaded(self, model: str, sources: list[str], settings: dict[str, Any]) -> Values:
        return self._model.loaded(model) | self._data.loaded(sources, settings) | self._settings.loaded(settings)

    def _show_plan(self, values: Values) -> Iterator[Values]:
        api = self._page.api
        model, sources, settings = self._chosen(values)
        api.remember("form", [model, sources, {name: settings[name] for name in settings.keys() - {"start_from"}}])
        command = planning.command(api.command_line(model, sources, settings))
        settings.pop("backup", None)
        origin = settings.pop("start_from", "")
        if values[self._planned] != [model, sources]:
            yield {self._plan: _WORKING, self._preview: "", self._planned: [model, sources]}
        try:
            plan = api.plan(model, sources, start_from=origin, **settings)
            preview = api.preview(sources, model, **settings)
        except InputError as error:
            needs_columns = {self._data.mapping: gr.update(open=True)} if error.code == "unclear_columns" else {}
            gate = visible_if(error.code == "needs_token")
            problem = self._page.explained(error)
            if error.code == "needs_speaker" and "speaker" not in settings:
                problem = message("This is a chat history. Choose whose messages to learn, below the data.")
            yield {self._plan: problem, self._preview: "", self._model.gate: gate, **needs_columns}
            return
        yield {
            self._plan: planning.plan(plan) + message(origin and f"This goes on from the adapter {origin}", "warning"),
            self._preview: planning.preview(preview),
            self._command: command,
            self._model.gate: visible_if(False),
        }

    def _run_trial(self, values: Values) -> Iterator[Values]:
        api, (model, sources, settings) = self._page.api, self._chosen(values)
        yield {self._message: message(_CHECKING)}
        measured = activity = None
        for trial in api.trial(model, sources, **settings):
            if trial["activity"] != activity:
                text = message(f"Trial: {trial['activity']}")
                yield {self._message: text, self._trial: trial["folder"], self._cancel: visible_if(True)}
            measured, activity = trial["measured"], trial["activity"]
        settings.pop("backup", None)
        yield {self._message: "", self._plan: planning.plan(api.plan(model, sources, **settings), measured)}

    def _cancel_trial(self, values: Values) -> Iterator[Values]:
        self._page.api.stop(values[self._trial], force=True)
        yield {self._message: ""}

    def _draw_occupant(self, _: Values) -> Values:
        name = self._page.host and self._page.host.loaded_model()
        text = (
            message(f"The host has {name} loaded, which takes memory that a run could use.", "warning") if name else ""
        )
        return {self._occupied: visible_if(name), self._occupant: text}

    def _unload_host(self, _: Values) -> Iterator[Values]:
        assert self._page.host
        yield {self._message: message("Unloading, once the host has finished any answer...")}
        self._page.host.unload_model()
        yield {self._message: ""}
