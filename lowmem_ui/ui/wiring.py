"""Wires the page's events: none is a public API route, errors are shown in place, and one poll updates live views."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import gradio as gr

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.ui import compat
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.drawing.labels import label_of

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import PageApi, SettingField

Values = dict[Any, Any]  # A handler's inputs, or the updates that it returns, keyed by component.
# No event is a public route, and none covers its outputs with a spinner.
_PRIVATELY: dict[str, Any] = {"api_name": False, "show_progress": "hidden"}


class Host(Protocol):
    """A program that shows the page as one of its tabs."""

    def models(self) -> list[str]: ...
    def data_sets(self) -> list[str]: ...
    def loaded_model(self) -> str | None: ...
    def unload_model(self) -> None: ...


@dataclass(frozen=True)
class _View:
    draw: Callable[[Values], Values]
    outputs: list[Any]
    problem: Any


class Page:
    """The state and the event helpers that all the tabs share."""

    def __init__(self, api: PageApi, blocks: Any, host: Host | None) -> None:
        self.api, self.blocks, self.host = api, blocks, host
        self.run = gr.State(None)  # The folder of the run that is being looked at.
        self._views: list[_View] = []

    def on(
        self,
        triggers: Any,
        handler: Callable[[Values], Values | Iterator[Values]],
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        problem: Any,
        **options: Any,
    ) -> Any:
        """Call `handler` on `triggers`, and show any error in the component `problem`. Return the event.

        A handler that yields goes through Gradio's queue. One that returns bypasses it, and so must be quick.
        """

        def streaming(values: Values) -> Iterator[Values]:
            try:
                with contextlib.closing(handler(_tidied(values))) as updates:  # type: ignore[type-var]
                    yield from updates
            except Exception as error:
                yield {problem: self.explained(error)}

        def quick(values: Values) -> Any:
            try:
                return handler(_tidied(values)) or {problem: gr.update()}
            except Exception as error:
                return {problem: self.explained(error)}

        streams = inspect.isgeneratorfunction(handler)
        options = {**_PRIVATELY, "queue": streams, "concurrency_limit": None, **options}
        outputs = list(dict.fromkeys([*outputs, problem]))
        listen = partial(gr.on, triggers) if isinstance(triggers, list) else triggers
        return listen(streaming if streams else quick, {*inputs, self.run}, outputs, **options)

    def on_latest(
        self, changes: list[Any], handler: Any, inputs: Iterable[Any], outputs: Iterable[Any], problem: Any
    ) -> Any:
        """Call `handler` with the latest values after any of `changes`.

        They all feed one event, so that no change is dropped and an older result never arrives after a newer one.
        """
        revision = gr.Number(0, visible=False)
        for change in changes:
            change(None, None, [revision], js="() => Date.now() + Math.random()", api_name=False)
        return self.on(revision.change, handler, inputs, outputs, problem, trigger_mode="always_last")

    def explained(self, error: Exception) -> str:
        """Return an error as a message in HTML, and log it if it is unexpected."""
        if isinstance(error, InputError | JobError | OSError):
            return message(str(error), "problem")
        logging.getLogger(__name__).error("An unexpected error in the page", exc_info=error)
        return message(
            f"Something went wrong in lowmem_ui ({error!r}). Runs and their checkpoints are safe.", "problem"
        )

    def live(self, draw: Callable[[Values], Values], outputs: list[Any], problem: Any) -> None:
        """Update `outputs` from `draw` at every poll.

        `draw` must not change a dropdown's choices, since that would close it if it is open.
        """
        self._views.append(_View(draw, outputs, problem))

    def start_polling(self, script: str) -> None:
        """Add the hidden button that redraws the live views, and load `script`, which clicks it every second.

        Gradio's own timers hold a connection for each browser tab, and hang the page once there are a few.
        """
        button, drawn = gr.Button("Refresh", elem_id="lowmem-poll"), gr.State({})
        outputs = list(dict.fromkeys(each for view in self._views for each in [*view.outputs, view.problem]))

        def poll(values: Values) -> Values:
            updates: Values = {}
            for view in self._views:
                try:
                    updates |= view.draw(values)
                except Exception as error:
                    updates[view.problem] = self.explained(error)
            # Only what has changed is sent, so that nothing flickers and a selection in the page survives.
            marks = {outputs.index(component): hash(repr(update)) for component, update in updates.items()}
            changed = {
                outputs[place]: updates[outputs[place]] for place in marks if values[drawn].get(place) != marks[place]
            }
            return {**changed, drawn: marks}

        button.click(poll, {self.run, drawn}, [*outputs, drawn], queue=False, **_PRIVATELY)
        self.blocks.load(None, js=script, **_PRIVATELY)


def _tidied(values: Values) -> Values:
    return {each: compat.as_typed(each, value) for each, value in values.items()}


def filled(values: Values, components: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the user has filled in, by name."""
    return {name: values[each] for name, each in components.items() if str(values[each] or "").strip()}


def lines_of(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def setting_input(name: str, field: SettingField) -> Any:
    """Create the input for a setting. Empty means the default, so that a form holds only what its user has changed."""
    shared = {"label": label_of(name), "info": field["help"], "min_width": 230}
    if field["choices"]:
        return gr.Dropdown(choices_of(field, field["default"]), value="", filterable=False, **shared)
    return gr.Textbox(
        "",
        placeholder="" if name == "system_prompt" else placeholder_of(field["default"]),
        lines=1 + (name == "sample_prompts"),
        max_lines=4 if "prompt" in name else 1,
        **shared,
    )


def choices_of(field: SettingField, default: Any) -> list[Any]:
    return [("Auto" if default is None else f"Default ({default})", ""), *field["choices"]]


def placeholder_of(default: Any) -> str:
    return "Auto" if default is None else str(default)


def edits_of(components: Iterable[Any]) -> list[Any]:
    """Return the events that fire when a user has finished changing these components."""
    return [each.blur if isinstance(each, gr.Textbox) else each.input for each in components]


def visible_if(condition: object) -> Any:
    return gr.update(visible=bool(condition))
