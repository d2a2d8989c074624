"""Exporting: the user says where the model will be used, and the format and the folder follow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui.consent import Consent
from lowmem_ui.ui.downloads import Downloads
from lowmem_ui.ui.drawing import results
from lowmem_ui.ui.drawing.html import heading, message
from lowmem_ui.ui.source_picker import NOTHING_CHOSEN, SourcePicker
from lowmem_ui.ui.wiring import Page, Values, edits_of, filled, setting_input, visible_if

if TYPE_CHECKING:
    from lowmem_ui.exports.background import ExportStatus


class ExportTab:
    def __init__(self, page: Page) -> None:
        self._page, self._downloads = page, Downloads(page)
        programs = [(title, name) for name, title in page.api.programs().items()]
        fields = {name: field for name, field in page.api.fields().items() if field["group"] == "Export"}
        with gr.Tab("Export", id="export") as self._tab, gr.Row():
            with gr.Column(min_width=320):
                self.source = SourcePicker(page, "What to export")
                self._program = gr.Radio(
                    programs, value="textgen" if page.host else "ollama", label="Where will you use it?"
                )
                self._ollama_name = gr.Textbox(
                    label="Its name in Ollama", placeholder="After the run", max_lines=1, visible=False
                )
                with gr.Group(visible=False) as self._hub:
                    self._repo = gr.Textbox(label="Repository", placeholder="your-name/my-model", max_lines=1)
                    self._token = gr.Textbox(
                        label="Token that may write",
                        type="password",
                        info="Not needed after hf auth login. It is not kept.",
                    )
                    self._public = gr.Checkbox(False, label="Let anyone see it")
                with gr.Accordion("Format, size and device", open=False):
                    with gr.Row():
                        self._settings = {name: setting_input(name, field) for name, field in fields.items()}
                    self._out = gr.Textbox(label="Folder", placeholder="Where the program looks for it", max_lines=1)
                    self._check = gr.Checkbox(True, label="Check that the export is what was trained")
                self._plan = gr.HTML(elem_id="lowmem-export-plan")
                with gr.Row():
                    self._export = gr.Button("Start the export", variant="primary", scale=2, min_width=140)
                    self._cancel = gr.Button("Cancel", interactive=False, min_width=100)
                self._replacing = Consent(page, "Replace it")
                self._message = gr.HTML(elem_id="lowmem-export-message")
            with gr.Column(min_width=320):
                gr.HTML(heading("Exports"))
                self._list = gr.HTML(elem_id="lowmem-exports")
                self._to_ollama = gr.Button("Add the newest GGUF to Ollama", size="sm", visible=False)
        self.strength = self._settings["strength"]
        self._form = [*self.source.inputs, self._program, self._out, *self._settings.values()]

    def wire(self) -> None:
        page = self._page
        changes = [
            *self.source.wire(self._tab, self._message),
            *edits_of([self._program, self._out, *self._settings.values()]),
        ]
        page.on_latest(
            [*changes, self._tab.select], self._show_plan, self._form, [self._hub, self._ollama_name], self._plan
        )
        inputs = [*self._form, self._repo, self._token, self._public, self._check, self._ollama_name]
        self._replacing.guard(self._export.click, self._start, inputs, [], self._message)
        page.on(self._cancel.click, self._cancel_all, [], [], self._message)
        page.on(self._to_ollama.click, self._add_to_ollama, [], [], self._message)
        page.live(self._draw, [self._cancel, self._export, self._to_ollama], self._list)

    def _options(self, values: Values) -> tuple[str, dict[str, Any]]:
        source, options = self.source.chosen(values)
        return source, {
            **options,
            "program": values[self._program],
            **filled(values, {**self._settings, "out": self._out}),
        }

    def _show_plan(self, values: Values) -> Iterator[Values]:
        adds_to_ollama = self._adds_to_ollama(values)
        yield {
            self._hub: visible_if(values[self._program] == "hub"),
            self._ollama_name: visible_if(adds_to_ollama),
        }
        if self.source.is_empty(values):
            yield {self._plan: message(NOTHING_CHOSEN)}
            return
        source, options = self._options(values)
        plan = results.export_plan(self._page.api.export_plan(source, **options), adds_to_ollama=adds_to_ollama)
        scaled = (
            f"It is exported at strength {options['strength']}, as set under Format." if "strength" in options else ""
        )
        yield {self._plan: message(scaled, "warning") + plan}

    def _adds_to_ollama(self, values: Values) -> bool:
        return bool(values[self._program] == "ollama" and self._page.api.has_ollama())

    def _start(self, values: Values, consent: dict[str, bool]) -> Iterator[Values]:
        source, options = self._options(values)
        if self._adds_to_ollama(values):
            options["ollama"] = values[self._ollama_name].strip() or None
        if values[self._program] == "hub":
            options |= {"public": values[self._public], **filled(values, {"push": self._repo, "token": self._token})}
        self._page.api.start_export(source, check=values[self._check], **options, **consent)
        yield {self._message: ""}

    def _cancel_all(self, _: Values) -> Values:
        for export in self._page.api.exports():
            if export["state"] == "running":
                self._page.api.cancel_export(export["folder"])
        return {}

    def _add_to_ollama(self, _: Values) -> Iterator[Values]:
        yield {self._message: message("Adding it to Ollama...")}
        name = self._page.api.add_to_ollama(_ggufs(self._page.api.exports())[0])
        yield {self._message: message(f"It is in Ollama: ollama run {name}", "good")}

    def _draw(self, _: Values) -> Values:
        exports = self._page.api.exports()
        is_busy = any(export["state"] == "running" for export in exports)
        return {
            self._list: results.exports(exports, self._downloads.link),
            self._export: gr.update(interactive=not is_busy),
            self._cancel: gr.update(interactive=is_busy),
            self._to_ollama: visible_if(_ggufs(exports) and self._page.api.has_ollama()),
        }


def _ggufs(exports: list[ExportStatus]) -> list[str]:
    return [export["folder"] for export in exports if export["result"] and export["result"]["to"] == "gguf"]
