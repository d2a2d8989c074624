"""What the job that chats is asked, and what it answers. One process is asked to load once, and then to answer."""

from typing import Any, TypedDict

from pydantic import BaseModel

from lowmem_ui.jobs import Job
from lowmem_ui.runs.trained import Trained
from lowmem_ui.settings.schema import Budget


class ChatModels(BaseModel):
    adapters: list[Trained]  # The second, if there is one, answers beside the first.
    budget: Budget


class Question(BaseModel):
    messages: list[dict[str, Any]]
    max_tokens: int
    temperature: float = 0
    with_base: bool = False
    strength: float = 1


class Answers(TypedDict):
    texts: dict[str, str]  # Each side's answer so far. The sides are tuned, base and beside.
    tokens_per_second: float | None
    is_streamed: bool


LOAD: Job[ChatModels, None] = Job("lowmem_ui.worker.chat", "The chat", ChatModels, "load")
ANSWER: Job[Question, Answers] = Job(LOAD.module, LOAD.title, Question, "answer")
