"""Asks for confirmation on the page before something is replaced or lost, where the command line needs a flag."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from lowmem_ui.errors import NeedsConsent
from lowmem_ui.ui.drawing.html import message
from lowmem_ui.ui.wiring import Page, Values, visible_if

# An action takes the form's values, and the keyword arguments that carry the user's consent.
Action = Callable[[Values, dict[str, Any]], Iterator[Values]]


def make_sure(consent: dict[str, Any], question: str) -> None:
    """Ask a question of the page's own, unless this very question has been answered. The API is not passed that."""
    if consent.pop("sure", None) != question:
        raise NeedsConsent(question, "", "sure")


class Consent:
    def __init__(self, page: Page, **answers: str) -> None:
        """`answers` has the title of the button that says yes, for each argument that the action may ask for."""
        self._page, self._answers = page, answers
        with gr.Row(visible=False, elem_classes="lowmem-banner") as self.row:
            self._question = gr.HTML()
            self._yes = gr.Button("Yes", variant="stop", size="sm", scale=0, min_width=170)
            self._no = gr.Button("Leave it", size="sm", scale=0, min_width=100)
        # A hash of the values that the question was about, and the consent that a yes gives.
        self._asked = gr.State((None, {}))

    def guard(self, trigger: Any, action: Action, inputs: list[Any], outputs: list[Any], problem: Any) -> list[Any]:
        """Do `action` on `trigger`. If it needs consent, ask, and do it again on a yes. Return both events."""
        page = self._page

        def attempt(values: Values, *, is_answer: bool = False) -> Iterator[Values]:
            subject = hash(repr([values[each] for each in (*inputs, page.run)]))
            asked_about, on_yes = values[self._asked]
            # A yes does not carry over to a name or a run that was chosen after the question.
            consent = on_yes if is_answer and asked_about == subject else {}
            yield {self.row: visible_if(False)}
            try:
                yield from action(values, dict(consent))
            except NeedsConsent as error:
                if error.setting not in self._answers:
                    raise
                yield {
                    self.row: visible_if(True),
                    self._question: message(error.reason, "warning"),
                    self._yes: self._answers[error.setting],
                    self._asked: (
                        subject,
                        {**consent, error.setting: error.reason if error.setting == "sure" else True},
                    ),
                    problem: "",
                }

        def answer(values: Values) -> Iterator[Values]:
            yield from attempt(values, is_answer=True)

        page.on(self._no.click, lambda _: {self.row: visible_if(False)}, [], [self.row], problem)
        parts = [self.row, self._question, self._yes, self._asked, *outputs]
        return [
            page.on(event, handler, [*inputs, self._asked], parts, problem, concurrency_limit=1, then_poll=True)
            for event, handler in ((trigger, attempt), (self._yes.click, answer))
        ]
