"""The choice of a goal (a preset), with the other settings folded away below it, built from the settings models."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.ui import data_form
from lowmem_ui.ui.consent import Consent
from lowmem_ui.ui.drawing.html import heading, message, quiet
from lowmem_ui.ui.drawing.labels import label_of
from lowmem_ui.ui.wiring import Page, Values, choices_of, edits_of, filled, lines_of, placeholder_of, setting_input

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import SettingField

FIRST_GOAL = "talk-like-someone"
_MEMORY, _TRAINING, _JUDGING = "Memory", "Training settings", "Held-out loss and samples"
_OF_JUDGING = ("eval_fraction", "eval_every", "early_stop", "patience", "keep_every", "samples", "sample_prompts")


class SettingsForm:
    def __init__(self, page: Page, fields: dict[str, SettingField]) -> None:
        self._page, self._fields = page, fields
        gr.HTML(heading("Goal", 3))
        self.goal = gr.Radio(self._goals(), value=FIRST_GOAL, label="Goal", show_label=False, container=False)
        self._about = gr.HTML()
        self._settings: dict[str, Any] = {}
        for title in (_MEMORY, _TRAINING, _JUDGING):
            with gr.Accordion(title, open=False), gr.Row():
                for name, field in fields.items():
                    if _section_of(name, field) == title:
                        self._settings[name] = setting_input(name, field)
                if title == _JUDGING:
                    self._eval_data = gr.Textbox(
                        label=label_of("eval_data"),
                        info="Other data to judge by, one a line.",
                        max_lines=4,
                        min_width=230,
                    )
        with gr.Accordion("Name, backup and your own presets", open=False):
            self.name = gr.Textbox(label="Name of the run", placeholder="After the model and the data", max_lines=1)
            self._options = {
                "eval_data": self._eval_data,
                "backup": gr.Textbox(
                    label="Backup folder",
                    info="A new folder on another drive, for a copy every ten minutes.",
                    max_lines=1,
                ),
            }
            self._preset_name = gr.Textbox(label="Preset name", info="Saves these settings as a goal.", max_lines=1)
            self._save = gr.Button("Save preset", size="sm")
            self._replacing = Consent(page, "Replace that preset")
        with gr.Accordion("Train an adapter further", open=False) as self._further:
            self._options["start_from"] = gr.Textbox(
                label="Adapter to start from",
                info="A run, a checkpoint or a PEFT LoRA folder. It stays as it is. Empty starts anew.",
                max_lines=1,
            )
        self._message = gr.HTML(elem_id="lowmem-preset-message")
        self.inputs = [self.goal, self.name, *self._settings.values(), *self._options.values()]
        self.loaded_parts = [*self.inputs, self._about, self._further]

    def settings(self, values: Values) -> dict[str, Any]:
        given = filled(values, self._settings | self._options)
        if "eval_data" in given:
            given["eval_data"] = lines_of(given["eval_data"])
        return {"preset": values[self.goal], **given}

    def loaded(self, settings: dict[str, Any]) -> Values:
        """Return the updates that fill the form with these settings."""
        goals = self._goals()
        goal = next((name for _, name in goals if name == settings.get("preset")), FIRST_GOAL)
        hints, settings = self._hints(goal), {**settings, "eval_data": "\n".join(settings.get("eval_data", []))}
        values = {
            each: {**hints.get(each, gr.update()), "value": settings.get(name, "")}
            for name, each in (self._settings | self._options).items()
        }
        values[self._further] = gr.update(open="start_from" in settings)
        return {**hints, **values, self.goal: gr.update(choices=goals, value=goal)}

    def wire(self, data: data_form.DataForm) -> list[Any]:
        """Returns the events after which the plan is out of date."""
        page = self._page

        def save(values: Values, consent: dict[str, bool]) -> Iterator[Values]:
            name = values[self._preset_name].strip()
            settings = filled(values, self._settings) | data.reusable_settings(values)
            path = page.api.save_preset(name, preset=values[self.goal], overwrite=bool(consent), **settings)
            yield {self.goal: gr.update(choices=self._goals(), value=name), self._message: message(f"Saved in {path}")}

        inputs = [*self.inputs, *data.inputs, self._preset_name]
        self._replacing.guard(self._save.click, save, inputs, [self.goal], self._message)
        chosen = page.on(
            self.goal.input,
            lambda values: self._hints(values[self.goal]),
            [self.goal],
            self.loaded_parts,
            self._message,
        )
        return [chosen.then, *edits_of([*self._settings.values(), *self._options.values()])]

    def _goals(self) -> list[tuple[str, str]]:
        return [(label_of(name), name) for name in sorted(self._page.api.goals(), key=lambda name: name != FIRST_GOAL)]

    def _hints(self, goal: str) -> Values:
        """Return the updates that describe the goal, and show in each empty field the default that it stands for."""
        preset, hints = self._page.api.preset(goal), {self._about: quiet(self._page.api.goals()[goal])}
        for name, each in self._settings.items():
            field = self._fields[name]
            default = preset.get(name, field["default"])
            hints[each] = (
                gr.update(choices=choices_of(field, default))
                if field["choices"]
                else gr.update(placeholder=placeholder_of(default))
            )
        return hints


def _section_of(name: str, field: SettingField) -> str | None:
    if field["group"] == "Export" or name in data_form.SETTINGS:
        return None
    return _MEMORY if field["group"] == "Budget" or name == "quant" else _JUDGING if name in _OF_JUDGING else _TRAINING
