"""Choosing something trained: a run, one of its checkpoints, or another tool's adapter."""

from pathlib import PurePath
from typing import Any

import gradio as gr

from lowmem_ui.ui.wiring import Page, Values

_OTHER = ("An adapter from another tool", "")


class SourcePicker:
    def __init__(self, page: Page, label: str) -> None:
        self._page = page
        self.choice = gr.Dropdown([_OTHER], value="", label=label, filterable=False)
        with gr.Row() as self._other:
            self._folder = gr.Textbox(label="Adapter folder", info="A PEFT LoRA folder.", max_lines=1)
            self._base = gr.Textbox(
                label="Its base model", info="Only if it is not where the adapter says.", max_lines=1
            )
        self._picked_at = gr.State("")  # The run that was in view when the user last chose for themselves.
        self.inputs = [self.choice, self._folder, self._base, self._picked_at]
        self.parts = [self.choice, self._other]

    def chosen(self, values: Values) -> tuple[str, dict[str, Any]]:
        """The source, and the options that go with it."""
        if values[self.choice]:
            return values[self.choice], {}
        if not values[self._folder].strip():
            raise self._page.api.InputError("Nothing is chosen. Train a run first, or give an adapter's folder.")
        return values[self._folder], {"base": values[self._base].strip() or None}

    def offer(self, values: Values, *, keep: bool = True) -> Values:
        choices = []
        for run in (run for run in self._page.support.summaries() if run["adapter"]):
            choices.append(
                (run["name"] + ("" if run["state"] == "finished" else " · newest checkpoint"), run["folder"])
            )
            earlier = [path for path in reversed(run["checkpoints"]) if path != run["adapter"]]
            choices += [(f"{run['name']} · step {int(PurePath(path).name[5:]):,}", path) for path in earlier]
        known = [value for _, value in choices]
        is_theirs = keep and values[self._picked_at] == values[self._page.run]
        wanted = [values[self.choice] if is_theirs else None, values[self._page.run], *known]
        value = "" if keep and values.get(self._folder) else next((each for each in wanted if each in known), "")
        return {
            self.choice: gr.update(choices=[*choices, _OTHER], value=value),
            self._other: gr.update(visible=not value),
        }

    def wire(self, tab: Any, problem: Any) -> list[Any]:
        """Returns the events after which something else may be chosen."""
        page = self._page

        def reveal(values: Values) -> Values:
            return {
                self._picked_at: values[page.run],
                self._other: gr.update(visible=not values[self.choice]),
                **({self._folder: ""} if values[self.choice] else {}),
            }

        page.on([page.blocks.load, tab.select], self.offer, self.inputs, self.parts, problem)
        page.on(self.choice.input, reveal, [self.choice], [self._other, self._folder, self._picked_at], problem)
        return [self.choice.change, self._folder.blur, self._base.blur]
