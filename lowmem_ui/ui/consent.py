"""Asks for confirmation on the page before something is replaced or lost, where the command line needs a flag."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from lowmem_ui.errors import NeedsConsent
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.wiring import Page, Values, visible_if

# An action takes the form's values, and the keyword arguments that carry the user's consent.
Action = Callable[[Values, dict[str, bool]], Iterator[Values]]


class Consent:
    def __init__(self, page: Page, yes: str) -> None:
        self._page = page
        with gr.Row(visible=False, elem_classes="lowmem-banner") as self._row:
            self._question = gr.HTML()
            self._yes = gr.Button(yes, variant="stop", size="sm", scale=0, min_width=170)
            self._no = gr.Button("Leave it", size="sm", scale=0, min_width=100)
        # The keyword argument that a yes sets to True, and a hash of the values that the question was about.
        self._asked = gr.State(None)

    def guard(self, trigger: Any, action: Action, inputs: list[Any], outputs: list[Any], problem: Any) -> None:
        """Do `action` on `trigger`. If it needs consent, ask, and do it again on a yes."""
        page = self._page

        def attempt(values: Values, *, is_answer: bool = False) -> Iterator[Values]:
            subject = hash(repr([values[each] for each in (*inputs, page.run)]))
            argument, asked_about = values[self._asked] or (None, None)
            yield {self._row: visible_if(False)}
            try:
                # A yes does not carry over to a name or a run that was chosen after the question.
                yield from action(values, {argument: True} if is_answer and argument and asked_about == subject else {})
            except NeedsConsent as error:
                question = {self._question: message(error.reason, "warning"), self._asked: (error.setting, subject)}
                yield {self._row: visible_if(True), problem: "", **question}

        def answer(values: Values) -> Iterator[Values]:
            yield from attempt(values, is_answer=True)

        parts = [self._row, self._question, self._asked, *outputs]
        for event, handler in ((trigger, attempt), (self._yes.click, answer)):
            page.on(event, handler, [*inputs, self._asked], parts, problem, concurrency_limit=1)
        page.on(self._no.click, lambda _: {self._row: visible_if(False)}, [], [self._row], problem)
