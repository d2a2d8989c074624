"""Ties a `Form` to the inputs that hold it in the browser."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gradio as gr

from lowmem_ui.ui.boxes import filled
from lowmem_ui.ui.train.form import Form
from lowmem_ui.ui.wiring import Page, Values

Action = Callable[[Form, Values], Form]


class FormInputs:
    """The inputs are the form's only state, so that a handler always reads what the user sees at that moment.

    Each step of the tab puts its inputs here as it makes them.
    """

    model: Any
    goal: Any

    def __init__(self, page: Page) -> None:
        self._page = page
        self.own: dict[str, Any] = {}
        self._sources = gr.Textbox("", visible=False)  # A list in JSON, or empty until the saved form has arrived.
        self._actions: list[Any] = []

    @property
    def all(self) -> list[Any]:
        return [self.model, self._sources, self.goal, *self.own.values()]

    @property
    def changes(self) -> list[Any]:
        """The events after which the form may differ. A box that is folded away has no events of its own."""
        return [*(each.change for each in self.all), *(each.then for each in self._actions)]

    def is_loaded(self, values: Values) -> bool:
        return bool(values[self._sources])

    def read(self, values: Values) -> Form:
        sources = tuple(json.loads(values[self._sources] or "[]"))
        return Form(values[self.model], sources, values[self.goal], filled(values, self.own))

    def written(self, form: Form, values: Values) -> Values:
        """Return the updates that make the inputs hold `form`. One that is right already may be being typed in."""
        wanted = {self.model: form.model, self._sources: json.dumps(form.sources), self.goal: form.goal}
        wanted |= {box: form.own.get(name, box.value) for name, box in self.own.items()}
        return {each: value for each, value in wanted.items() if (value or "") != (values[each] or "")}

    def on(
        self, triggers: Any, action: Action, inputs: Iterable[Any], problem: Any, also: Values | None = None
    ) -> None:
        """On `triggers`, replace the form with what `action` makes of it, and apply the updates in `also`."""

        def act(values: Values) -> Iterator[Values]:
            yield {**self.written(action(self.read(values), values), values), problem: "", **(also or {})}

        self.after(self._page.on(triggers, act, [*self.all, *inputs], [*self.all, *(also or {})], problem))

    def after(self, event: Any) -> None:
        """Declare that an event changes the form."""
        self._actions.append(event)
