"""Gathers a logged conversation into alternating turns, and reports what is left out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Message, Rows

# What a reader raises where a log lacks a field, or has one of another type.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)
# Each is a warning, and the noun that its {} counts.
HIDDEN = "Left out {} that the program hides or wrote itself.", "message"
TOOL = "Left out {} to or from a tool, such as a web search. The answers that follow are learned.", "message"
OTHER_VERSION = "Left out {} that the user edited or had written again. The kept version is read.", "message"
ATTACHMENT = "Left out {}, such as a picture. The answer to one is only context.", "attachment"
UNANSWERED = "Left out {} at the end of a chat.", "unanswered question"
WORDLESS = "Left out {} to a message that has no words.", "answer"
UNFINISHED = "Kept {} only as context.", "unfinished answer"
DISLIKED = "Kept {} with a thumbs-down only as context.", "answer"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    is_context: bool = False
    lacks_attachment: bool = False


class Transcript:
    def __init__(self, file: DataFile, spot: str) -> None:
        self.place = f"{file.name}, {spot}"
        self._findings, self._spot = file.findings, spot
        self._system: list[str] = []
        self._turns: list[_Turn] = []

    def note(self, warning: tuple[str, str], count: int = 1) -> None:
        for _ in range(count):
            self._findings.add(warning[0], self.place, warning[1])

    def instruct(self, text: str | None) -> None:
        """Add to the system prompt."""
        if text and text.strip() and text.strip() not in self._system:
            self._system.append(text.strip())

    def say(self, role: str, text: str | None, reasoning: str | None = None) -> None:
        """Add a message of the user's or the assistant's. One side's consecutive messages are one turn."""
        if role not in ("user", "assistant"):
            raise ValueError(role)
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        for words, kept in ((text, self._turns[-1].texts), (reasoning, self._turns[-1].reasoning)):
            if words and words.strip():
                kept.append(words.strip())

    def attach(self, role: str, name: str | None = None, text: str | None = None) -> None:
        """Add an attachment: its text if the log has that, and otherwise the fact that it is missing."""
        self.say(role, text and f"{name or 'Attachment'}:\n{text}")
        if not text:
            self.note(ATTACHMENT)
            self._turns[-1].lacks_attachment = True

    def rule_out(self, warning: tuple[str, str]) -> None:
        """Make the answer that was just added context."""
        if self._turns[-1].texts and not self._turns[-1].is_context:
            self.note(warning)
            self._turns[-1].is_context = True

    def rows(self) -> Rows:
        """Yield the chat as a row, or report that it has nothing to learn."""
        turns = self._alternating()
        if turns and turns[-1].role == "user":
            self.note(UNANSWERED)
            turns.pop()
        if not any(turn.role == "user" for turn in turns):
            self._findings.skip(self.place, "the conversation has no question with an answer")
            return
        messages: list[Message] = [{"role": "system", "content": "\n\n".join(self._system)}] if self._system else []
        for number, turn in enumerate(turns):
            messages.append({"role": turn.role, "content": "\n\n".join(turn.texts)})
            if turn.role == "assistant" and turn.reasoning:
                messages[-1]["reasoning_content"] = "\n\n".join(turn.reasoning)
            if turn.role == "assistant" and (turn.is_context or (number and turns[number - 1].lacks_attachment)):
                messages[-1]["weight"] = 0
        yield self._spot, messages

    def _alternating(self) -> list[_Turn]:
        """Return the exchanges in which both sides have words, since templates insist that the sides take turns."""
        turns: list[_Turn] = []
        for number, turn in enumerate(self._turns):
            if not turn.texts:
                if turn.role == "assistant" and turns and turns[-1].role == "user":
                    self.note(("Left out {} whose answer has no words.", "question"))
                    turns.pop()
            elif turn.role == "assistant" and number and not self._turns[number - 1].texts:
                self.note(WORDLESS)
            else:
                turns.append(turn)
        return turns


def branch(nodes: Mapping[Any, Any], last: Any, parent_field: str) -> list[Any]:
    """Return the nodes of a tree of messages from its root to `last`, or to the latest leaf if that is not there."""
    if last not in nodes:
        parents = {node.get(parent_field) for node in nodes.values()}
        last = next((key for key in reversed(list(nodes)) if key not in parents), None)
    found: dict[Any, Any] = {}
    while last in nodes and last not in found:
        found[last] = nodes[last]
        last = nodes[last].get(parent_field)
    return list(reversed(found.values()))
