"""Choosing a model: from a short list, from what is on this machine, or by any name or folder."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.drawing.html import heading, message
from lowmem_ui.ui.wiring import Page, Values
from lowmem_ui.words import in_words

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import ListedModel

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OTHER = ("Another: type its name or folder below", "")


class ModelForm:
    def __init__(self, page: Page) -> None:
        self._page = page
        gr.HTML(heading("Model", 1))
        with gr.Group():
            self._list = gr.Dropdown([_OTHER], value="", label="Choose a model", filterable=False)
            self.model = gr.Textbox(FIRST_MODEL, label="Hub name or folder", max_lines=1)
        with gr.Column(visible=False) as self.gate:
            self._token = gr.Textbox(
                label="Hugging Face token",
                type="password",
                info="Accept the licence on the model's page, then paste a token from huggingface.co/settings/tokens.",
            )
            self._log_in = gr.Button("Use this token", size="sm")
        with gr.Accordion("Download to another drive", open=False):
            self._folder = gr.Textbox(
                label="Download folder",
                placeholder="Hugging Face's usual cache",
                max_lines=1,
                info="For new downloads.",
            )
        self._message = gr.HTML(elem_id="lowmem-model-message")
        self.loaded_parts = [self._list, self.model, self._folder]

    def loaded(self, model: str) -> Values:
        """Return the updates that fill the form with this model."""
        return {self._list: self._listed(model), self.model: model, self._folder: self._page.api.download_folder()}

    def _listed(self, model: str) -> Any:
        page = self._page
        choices = [(_label(each), each["name"]) for each in page.api.models()]
        choices += [
            (f"{PurePath(path).name} · in the host's folder", path)
            for path in (page.host.models() if page.host else [])
        ]
        is_listed = any(model == value for _, value in choices)
        return gr.update(choices=[*choices, _OTHER], value=model if is_listed else "")

    def wire(self) -> list[Any]:
        """Returns the events after which the plan is out of date."""
        page = self._page

        def log_in(values: Values) -> Iterator[Values]:
            name = page.api.log_in(values[self._token])
            yield {self._token: "", self._message: message(f"You are logged in to the Hub as {name}.")}

        def move_downloads(values: Values) -> Values:
            folder = page.api.download_folder(values[self._folder])
            return {self._message: message(f"New downloads go to {folder}" if folder else "")}

        def pick(values: Values) -> Values:
            return {self.model: values[self._list]} if values[self._list] else {}

        def follow_typing(values: Values) -> Values:
            typed = values[self.model].strip()
            return {} if typed == values[self._list] else {self._list: self._listed(typed)}

        typed = [self.model.blur, self.model.submit]
        return [
            page.on(self._list.input, pick, [self._list], [self.model], self._message).then,
            page.on(typed, follow_typing, [self.model, self._list], [self._list], self._message).then,
            page.on([self._log_in.click, self._token.submit], log_in, [self._token], [self._token], self._message).then,
            page.on(self._folder.blur, move_downloads, [self._folder], [], self._message).then,
        ]


def _label(model: ListedModel) -> str:
    size = f"{in_words(model['download_bytes'])} download" if model["download_bytes"] else "downloaded"
    return " · ".join([model["name"].partition("/")[2] or model["name"], size, *model["notes"]])
