"""Choosing data, and saying which of its columns is which."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.errors import InputError
from lowmem_ui.ui.drawing.html import heading
from lowmem_ui.ui.drawing.labels import label_of
from lowmem_ui.ui.wiring import Page, Values, edits_of, filled, lines_of, setting_input

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import SettingField

COLUMNS = ("prompt_column", "answer_column", "context_column", "text_column", "chosen_column", "rejected_column")
_OTHERS = ("system_prompt", "learn", "sheet", "encoding", "read_as")
SETTINGS = (*COLUMNS, "speaker", *_OTHERS)
_OF_ONE_FILE = ("sheet", "encoding", "read_as")
_BY_NAME = "(by its name)"


class DataForm:
    def __init__(self, page: Page, fields: dict[str, SettingField]) -> None:
        self._page = page
        gr.HTML(heading("Data", 2))
        with gr.Group():
            self._drop = gr.File(label="Data files", file_count="multiple", height=150, elem_id="lowmem-drop")
            self._of_host = gr.Dropdown([("None", "")], value="", label="The host's data sets", visible=bool(page.host))
            self.data = gr.Textbox(
                self.sample(),
                label="Files, folders or Hub data sets",
                info="One a line. JSON, a table, text, EPUB, or a Telegram, WhatsApp or Discord export. "
                "The sample teaches a sea captain's voice.",
                max_lines=5,
            )
            self._speaker = gr.Dropdown(
                [], value=None, label="Whose messages to learn", allow_custom_value=True, visible=False
            )
        with gr.Accordion("Columns, system prompt and encoding", open=False) as self.mapping:
            with gr.Row():
                self._columns = {
                    name: gr.Dropdown(
                        [_BY_NAME], value=_BY_NAME, label=label_of(name), allow_custom_value=True, min_width=180
                    )
                    for name in COLUMNS
                }
            with gr.Row():
                self._others = {name: setting_input(name, fields[name]) for name in _OTHERS}
        self._message = gr.HTML()
        self.inputs = [self.data, self._speaker, *self._columns.values(), *self._others.values()]
        # The data whose columns are on offer. A hidden text box and not a State, so that its value is read at the same
        # moment as the other inputs.
        self._sources = gr.Textbox(visible=False)
        self.loaded_parts = [*self.inputs, self._of_host, self._sources]

    def sample(self) -> str:
        path = Path(self._page.api.sample_data())
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def sources(self, values: Values) -> list[str]:
        return lines_of(values[self.data])

    def settings(self, values: Values) -> dict[str, Any]:
        given = filled(values, {**self._columns, "speaker": self._speaker, **self._others})
        return {name: value for name, value in given.items() if value != _BY_NAME}

    def reusable_settings(self, values: Values) -> dict[str, Any]:
        """Return the settings that can be saved in a preset, because they are not specific to one file."""
        return {name: value for name, value in filled(values, self._others).items() if name not in _OF_ONE_FILE}

    def loaded(self, sources: list[str], settings: dict[str, Any]) -> Values:
        """Return the updates that fill the form with these sources and settings."""
        host_sets = [(Path(path).name, path) for path in (self._page.host.data_sets() if self._page.host else [])]
        return {
            self.data: "\n".join(sources),
            self._sources: "\n".join(sources),
            self._speaker: settings.get("speaker"),
            self._of_host: gr.update(choices=[("None", ""), *host_sets], value=""),
            **{each: settings.get(name, _BY_NAME) for name, each in self._columns.items()},
            **{each: settings.get(name, "") for name, each in self._others.items()},
        }

    def wire(self, after_loads: list[Any], meanwhile: Values) -> list[Any]:
        """Attach the handlers, and return the events after which the preview is out of date.

        `meanwhile` holds the updates to show while new data is read.
        """
        page, columns = self._page, list(self._columns.values())

        def take_drop(values: Values) -> Iterator[Values]:
            yield {
                self.data: "\n".join(page.api.keep_uploads(list(map(str, values[self._drop])))),
                self._drop: None,
            }

        def pick(values: Values) -> Values:
            return {self.data: values[self._of_host]} if values[self._of_host] else {}

        def offer_columns(values: Values) -> Iterator[Values]:
            """Offer the data's columns and speakers. For new data, first reset the file-specific settings."""
            sources, updates = self.sources(values), {}
            if sources != lines_of(values[self._sources]):
                updates = {self._others[name]: "" for name in _OF_ONE_FILE} | dict.fromkeys(columns, _BY_NAME)
                values |= updates | {self._speaker: None}
                yield dict(meanwhile)
            try:
                names = page.api.columns(sources, **filled(values, self._others))
                speakers = (
                    {} if names and len(sources) == 1 else page.api.speakers(sources, **filled(values, self._others))
                )
            except InputError:  # The preview reports the error.
                names, speakers = [], {}
            offers = {each: gr.update(choices=[_BY_NAME, *names], value=values[each]) for each in columns}
            offers[self._speaker] = gr.update(
                choices=list(speakers), value=values[self._speaker], visible=bool(speakers)
            )
            yield {**updates, **offers, self._sources: "\n".join(sources)}

        chosen = [
            page.on(self._drop.upload, take_drop, [self._drop], [self.data, self._drop], self._message).then,
            page.on(self._of_host.input, pick, [self._of_host], [self.data], self._message).then,
            self.data.blur,
            *after_loads,
        ]
        outputs = [*self.loaded_parts, *meanwhile]
        offered = page.on_latest(chosen, offer_columns, [*self.inputs, self._sources], outputs, self._message)
        return [offered.then, *edits_of([*columns, self._speaker, *self._others.values()])]
