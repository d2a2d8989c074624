"""From a messenger's history to chats in which one speaker gives the answers."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers.rows import Message
from lowmem_ui.errors import InputError
from lowmem_ui.words import counted

_LONG_SILENCE_SECONDS = 3 * 3600
_MOST_PROMPT_CHARACTERS = 1500  # Only the latest messages form a prompt, since in a busy group the answer is to those.


@dataclass(frozen=True)
class HistoryMessage:
    """One message in a messenger's history."""

    place: str
    seconds: float
    speaker: str
    text: str


@dataclass(frozen=True)
class ChatHistory:
    messenger: str
    threads: list[list[HistoryMessage]]
    num_left_out: int  # How many service lines, attachments and forwarded messages were dropped.

    def speakers(self) -> Counter[str]:
        return Counter(said.speaker for thread in self.threads for said in thread)

    def chats(self, speaker: str, file_name: str, findings: Findings) -> Iterator[tuple[str, list[Message]]]:
        if self.num_left_out:
            left_out = counted(self.num_left_out, "message")
            findings.remark(f"{file_name}: left out {left_out} with no words of the sender's, such as attachments.")
        own = spelled(speaker, self.speakers())
        for thread in self.threads:
            is_group = len({said.speaker for said in thread} - {own}) > 1
            for conversation in _conversations(thread):
                place, turns = conversation[0].place, _turns(conversation, own, is_group=is_group)
                if turns[0]["role"] == "assistant":
                    sentence = "The speaker's first words answer nobody, and are left out, in {}."
                    findings.add(sentence, f"{file_name}, {place}", "conversation")
                    del turns[0]
                if answered := turns[: len(turns) // 2 * 2]:
                    yield place, answered


def require_speaker(speaker: str | None, speakers: Counter[str]) -> None:
    if speaker and spelled(speaker, speakers):
        return
    listed = ", ".join(f'"{name}" ({counted(count, "message")})' for name, count in speakers.most_common(8))
    problem = f'Nobody in this chat history is called "{speaker}"' if speaker else "This is a chat history"
    raise InputError(
        f"{problem}. Choose whose words to learn with --speaker: {listed}.", code="needs_speaker", setting="speaker"
    )


def spelled(typed: str, names: Counter[str]) -> str | None:
    """Return the speaker's name as the history spells it, or None.

    An exact match wins; otherwise letter case and extra spaces are ignored.
    """
    alike = (name for name in names if name.casefold().split() == typed.casefold().split())
    return typed if typed in names else next(alike, None)


def _conversations(thread: list[HistoryMessage]) -> Iterator[list[HistoryMessage]]:
    starts = [n for n in range(1, len(thread)) if thread[n].seconds - thread[n - 1].seconds > _LONG_SILENCE_SECONDS]
    return (thread[start:stop] for start, stop in itertools.pairwise([0, *starts, len(thread)]) if stop)


def _turns(conversation: list[HistoryMessage], own: str | None, *, is_group: bool) -> list[Message]:
    """Convert a conversation to chat turns, with `own` as the assistant. One side's consecutive messages are one turn.

    In a group, all the others are the user, and each of their lines says who wrote it.
    """
    turns: list[Message] = []
    for is_own, burst in itertools.groupby(conversation, lambda said: said.speaker == own):
        if is_own:
            turns.append({"role": "assistant", "content": "\n".join(said.text for said in burst)})
        else:
            lines = [f"{said.speaker}: " * is_group + said.text for said in burst]
            sizes = itertools.accumulate(map(len, reversed(lines)))
            count = max(sum(size <= _MOST_PROMPT_CHARACTERS for size in sizes), 1)
            turns.append({"role": "user", "content": "\n".join(lines[-count:])})
    return turns
