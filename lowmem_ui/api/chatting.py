"""Talking to what was trained, in a process of its own."""

from collections.abc import Iterator
from typing import Any

from lowmem_ui import jobs
from lowmem_ui.errors import InputError
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.settings import Budget, parse
from lowmem_ui.runs.trained import Trained, find_trained


def chat(
    source: PathLike, prompt: str, *, base: str | None = None, max_tokens: int = 256, **budget: Any
) -> Iterator[str]:
    """The answer to `prompt`, piece by piece. `source` is a run, a checkpoint or a PEFT adapter folder."""
    if not prompt.strip() or max_tokens < 1:
        raise InputError("There is nothing to answer. Give a prompt, and max_tokens of at least 1.")
    trained = find_trained(source, base)
    request = {"prompt": prompt, "max_tokens": max_tokens, "budget": parse(Budget, budget).model_dump()}
    return _answer(trained, request)


def _answer(trained: Trained, request: jobs.Message) -> Iterator[str]:
    with trained.held() as held:
        request = {**request, "trained": held.model_dump(mode="json")}
        yield from (message["text"] for message in jobs.messages("lowmem_ui.worker.chat", request, title="The chat"))
