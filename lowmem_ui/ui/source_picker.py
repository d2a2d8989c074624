"""Choosing something trained: a run, one of its checkpoints, or another tool's adapter."""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import gradio as gr

from lowmem_ui.errors import InputError
from lowmem_ui.ui.boxes import path_box
from lowmem_ui.ui.wiring import Page, Values

if TYPE_CHECKING:
    from lowmem_ui.runs.listing import RunSummary

NOTHING_CHOSEN = "Nothing is chosen. A run is listed here once it has saved; or give another adapter's folder."
_OTHER = ("An adapter from another tool", "")


def adapter_choices(runs: list[RunSummary]) -> list[tuple[str, str]]:
    choices = []
    for run in (run for run in runs if run["adapter"]):
        choices.append((run["name"] + ("" if run["state"] == "finished" else " · latest save"), run["folder"]))
        earlier = [path for path in run["checkpoints"] if path != run["adapter"]]
        by_step = {int(PurePath(path).name[5:]): path for path in [*earlier, *run["milestones"]]}
        for step, path in sorted(by_step.items(), reverse=True):
            note = " · best" if path == run["best_adapter"] else " · kept" * (path in run["milestones"])
            choices.append((f"{run['name']} · step {step:,}{note}", path))
    return choices


class SourcePicker:
    def __init__(self, page: Page, label: str) -> None:
        self._page = page
        self.choice = gr.Dropdown([_OTHER], value="", label=label, filterable=False)
        with gr.Group() as self._other:
            self._folder = path_box(page, "adapter", "Adapter folder", info="A PEFT LoRA folder.")
            self._base = path_box(page, "model", "Its base model", info="Only if it is not where the adapter says.")
        self._picked_at = gr.State("")  # The run that was in view when the user last chose for themselves.
        self.inputs = [self.choice, self._folder, self._base, self._picked_at]
        self.parts = [self.choice, self._other]

    def is_empty(self, values: Values) -> bool:
        return not values[self.choice] and not values[self._folder].strip()

    def chosen(self, values: Values) -> tuple[str, dict[str, Any]]:
        """Return the chosen run's or adapter's folder, and the API options that go with it."""
        if values[self.choice]:
            return values[self.choice], {}
        if self.is_empty(values):
            raise InputError(NOTHING_CHOSEN)
        return values[self._folder], {"base": values[self._base].strip() or None}

    def offer(self, values: Values, *, keep: bool = True) -> Values:
        """Return the updates that refresh the list and select the run in view.

        With `keep`, a folder that the user typed stays selected, as does a choice made while this run was in view.
        """
        runs = self._page.api.summaries()
        choices = adapter_choices(runs)
        in_view = next((run for run in runs if run["folder"] == values[self._page.run]), None)
        offered = in_view and (in_view["best_adapter"] if in_view["advice"] else in_view["folder"])
        known = [value for _, value in choices]
        is_theirs = keep and values[self._picked_at] == values[self._page.run]
        wanted = [values[self.choice] if is_theirs else None, offered, *known]
        value = "" if keep and values.get(self._folder) else next((each for each in wanted if each in known), "")
        return {
            self.choice: gr.update(choices=[*choices, _OTHER], value=value),
            self._other: gr.update(visible=not value),
        }

    def take_from(self, other: SourcePicker, values: Values) -> Values:
        """Return the updates that copy another picker's choice into this one."""
        copied = {own: values[theirs] for own, theirs in zip(self.inputs, other.inputs, strict=True)}
        copied[self._picked_at] = values[self._page.run]
        return copied | self.offer(values | copied)

    def wire(self, tab: Any, problem: Any) -> list[Any]:
        """Attach the handlers, and return the events after which the choice may have changed."""
        page = self._page

        def reveal(values: Values) -> Values:
            return {
                self._picked_at: values[page.run],
                self._other: gr.update(visible=not values[self.choice]),
                **({self._folder: ""} if values[self.choice] else {}),
            }

        page.on([page.blocks.load, tab.select], self.offer, self.inputs, self.parts, problem)
        page.on(self.choice.input, reveal, [self.choice], [self._other, self._folder, self._picked_at], problem)
        return [self.choice.change, *(event for box in (self._folder, self._base) for event in (box.blur, box.submit))]
