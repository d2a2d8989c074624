"""Choosing a model and data, seeing the plan, and starting."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from lowmem_ui.ui import drawing
from lowmem_ui.ui.run_panel import LIVE_STATES, RunPanel
from lowmem_ui.ui.wiring import PRIVATELY, QUIETLY, expected_errors

_FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FIRST_PRESET = "talk-like-someone"
_QUANTS = [("As published", "none"), ("8-bit", "int8"), ("4-bit (QLoRA)", "nf4")]


class TrainPanel:
    def __init__(self, api: Any) -> None:
        self._api = api
        gr.HTML("<h2>Train</h2>")
        self._model = gr.Textbox(_FIRST_MODEL, label="Model", info="A Hugging Face name, or a folder.", max_lines=1)
        self._data = gr.Textbox(
            _shortened(Path(api.sample_data())),
            label="Data",
            info="Chats or Alpaca rows as .json or .jsonl, or .txt. The sample teaches a sea captain's way of talking.",
            max_lines=1,
        )
        self._upload = gr.UploadButton("Choose a data file", size="sm")
        goals = [(name.replace("-", " ").capitalize(), name) for name in api.presets()]
        self._preset = gr.Dropdown(goals, value=_FIRST_PRESET, label="Goal", filterable=False)
        with gr.Accordion("Memory", open=False):
            self._quant = gr.Radio(_QUANTS, value="none", label="Store the frozen weights")
            with gr.Row():
                self._vram = gr.Textbox(label="VRAM budget", placeholder="What is free, or 6GB", min_width=120)
                self._ram = gr.Textbox(label="RAM budget", placeholder="What is free, or 8GB", min_width=120)
        self._plan = gr.HTML(elem_id="lowmem-plan")
        self._start = gr.Button("Start", variant="primary")
        self._message = gr.HTML(elem_id="lowmem-start-message")

    def wire(self, blocks: Any, run: RunPanel) -> None:
        form = [self._model, self._data, self._preset, self._quant, self._vram, self._ram]
        plan = {"fn": self._show_plan, "inputs": form, "outputs": [self._plan], **PRIVATELY}
        typed = [box.blur for box in (self._model, self._data, self._vram, self._ram)]
        gr.on([blocks.load, *typed, self._preset.input, self._quant.input], trigger_mode="always_last", **plan)
        self._upload.upload(lambda path: path, [self._upload], [self._data], **QUIETLY).then(**plan)

        def start(*values: str) -> Iterator[list[Any]]:
            yield [gr.update(interactive=False), drawing.message("Checking the model and the data..."), gr.update()]
            try:
                folder = self._train(*values)
            except expected_errors(self._api) as error:
                yield [gr.update(interactive=True), drawing.message(str(error), problem=True), gr.update()]
            else:
                yield [gr.update(interactive=True), "", run.choices(folder)]

        # One at a time, so that a second tab's Start finds the first one's run.
        self._start.click(start, form, [self._start, self._message, run.choice], concurrency_limit=1, **PRIVATELY)

    def _show_plan(self, model: str, data: str, *values: str) -> Iterator[str]:
        yield drawing.message("Working out the plan...")
        try:
            yield drawing.plan(self._api.plan(model, data, **_settings(*values)))
        except expected_errors(self._api) as error:
            yield drawing.message(str(error), problem=True)

    def _train(self, model: str, data: str, *values: str) -> str:
        for folder in self._api.runs():
            with contextlib.suppress(*expected_errors(self._api)):
                if (status := self._api.status(folder))["state"] in LIVE_STATES:
                    break
        else:
            return str(self._api.train(model, data, **_settings(*values)))
        raise self._api.InputError(f"{status['name']} is still training. Wait for it to finish, or stop it first.")


def _shortened(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _settings(preset: str, quant: str, vram: str | None, ram: str | None) -> dict[str, str | None]:
    return {"preset": preset, "quant": quant, "vram": (vram or "").strip() or None, "ram": (ram or "").strip() or None}
