"""Lays a chat out as rows of text, and finds the characters in them that the model is to write.

A row is the prompt that the export would build for an answer, followed by that answer and a stop token. Earlier answers
are learned in the same row if the template shows them there as the model must write them. One that it shows otherwise,
as when it drops their reasoning, ends a row of its own.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lowmem_ui.data.findings import Unusable
from lowmem_ui.data.readers.rows import Message
from lowmem_ui.data.tokens.habits import QUESTION, THINK_TAGS
from lowmem_ui.data.tokens.template import Template
from lowmem_ui.models.tokenizer import MARK

Span = tuple[int, int]


@dataclass
class ChatRow:
    messages: list[Message]
    text: str
    learned: list[Span]
    thinks: bool


@dataclass(frozen=True)
class _Ending:
    """A chat that ends with an answer, cut into the parts that are and are not learned."""

    prompt: str
    empty_thought: str  # It is only context, so that an answer without reasoning does not teach skipping it.
    answer: str
    stop: str
    rest: str


def is_learned(message: Message) -> bool:
    has_words = message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and bool(has_words) and message.get("weight") != 0


class Answers:
    def __init__(self, template: Template, stops: list[str], turn_end: str) -> None:
        self._template, self._habits, self._turn_end = template, template.habits, turn_end
        self._stop = re.compile("|".join(map(re.escape, sorted(stops, key=len, reverse=True))))

    def rows(self, messages: list[Message], tools: Any) -> Iterator[ChatRow]:
        """Yield rows in which each of the chat's answers is learned once, from the last row to the first."""
        waiting = [turn for turn, message in enumerate(messages) if is_learned(message)]
        written = {turn: self._written(messages, tools, turn) for turn in waiting[:-1]}
        while waiting:
            chat, thinks = messages[: (last := waiting.pop()) + 1], self._template.thinks_in(messages[last])
            ending = self._ending(chat, tools)
            start = len(ending.prompt + ending.empty_thought)
            spans = {turn: self._span_in(ending.prompt, chat, tools, turn, written[turn]) for turn in waiting}
            waiting = [turn for turn, span in spans.items() if span is None]
            learned = [*filter(None, spans.values()), (start, start + len(ending.answer + ending.stop))]
            context: list[Message] = [{**each, "weight": 0} if n in waiting else each for n, each in enumerate(chat)]
            yield ChatRow(context, "".join(vars(ending).values()), learned, thinks)

    def longest_text(self, messages: list[Message], tools: Any) -> str:
        """Return a text as long as the chat's longest row, or a little longer, without laying the rows out."""
        turns = [turn for turn, message in enumerate(messages) if is_learned(message)]
        text = "".join(vars(self._ending(messages[: turns[-1] + 1], tools)).values()) if turns else ""
        thoughts = (messages[turn].get("reasoning_content", "") for turn in turns)
        return text + max((each for each in thoughts if each not in text), key=len, default="")

    def _ending(self, chat: list[Message], tools: Any) -> _Ending:
        *before, answer = chat
        thinks = self._template.thinks_in(answer)
        prompt = self._template.prompt(before, tools, thinks=thinks)
        reasoning, markup = answer.get("reasoning_content", ""), self._habits.markup or THINK_TAGS
        between, written = self._after(prompt, chat, tools, thinks=thinks)
        opening = "" if self._habits.ends_in_a_thought(prompt) else markup.opening
        if reasoning and not (self._habits.reasoning_field and _squeezed(reasoning) in _squeezed(written)):
            between, written = "", f"{opening}{reasoning}{markup.closing}{written.lstrip()}"
        elif not reasoning and not between and thinks and (not opening or self._habits.markup):
            between = opening + markup.closing
        elif not reasoning and not between and not opening:  # The prompt cannot be made to close the thought.
            written = markup.closing.lstrip() + written
        if thinks and prompt.endswith("\n"):  # Two line breaks would become one token, which no prompt ends with.
            between = between.lstrip("\n")
        typed = len(self._stop.findall(json.dumps(answer, ensure_ascii=False)))
        stops = list(self._stop.finditer(written))
        if len(stops) <= typed and not (stops and stops[-1].end() == len(written.rstrip())):
            stop = self._after_a_call if "tool_calls" in answer else self._turn_end
            return _Ending(prompt, between, written, stop, "")
        while len(stops) > 1 and not written[stops[-2].end() : stops[-1].start()].strip():
            stops.pop()  # Of several in a row, the model stops at the first.
        return _Ending(prompt, between, written[: stops[-1].start()], stops[-1][0], written[stops[-1].end() :])

    def _after(self, prompt: str, chat: list[Message], tools: Any, *, thinks: bool) -> tuple[str, str]:
        """Return what follows the prompt in the rendered chat: any empty thought, and then the rest."""
        options = self._habits.switched(thinks=thinks)
        whole = self._template.render(chat, tools, **options)
        has_reasoning = "reasoning_content" in chat[-1] and self._habits.reasoning_field
        if whole.startswith(prompt) and (has_reasoning or not self._habits.is_for_thinking):
            return "", whole[len(prompt) :]
        if not whole.startswith(prompt) and chat[:-1] != [QUESTION]:
            # The earlier turns are shown otherwise once this answer follows them, so it is rendered without them.
            alone = self._template.prompt([QUESTION], tools, thinks=thinks)
            between, written = self._after(alone, [QUESTION, chat[-1]], tools, thinks=thinks)
            opening = (self._habits.markup or THINK_TAGS).opening
            is_open, was_open = map(self._habits.ends_in_a_thought, (prompt, alone))
            if has_reasoning and is_open != was_open:
                written = written.removeprefix(opening.strip()).lstrip() if is_open else opening + written
            return between * (is_open == was_open), written
        # The answer begins where the chat first differs from one with a plain marker in its place.
        marker: Message = {"role": "assistant", "content": MARK}
        if has_reasoning:
            marker["reasoning_content"] = MARK
        start = _before_tag(whole, _shared_length(whole, self._template.render([*chat[:-1], marker], tools, **options)))
        if not whole.startswith(prompt):
            return "", whole[start:]
        between = whole[len(prompt) : start]
        is_thought = "think" in between.lower()
        return between * is_thought, whole[len(prompt) + len(between) * is_thought :]

    def _written(self, messages: list[Message], tools: Any, turn: int) -> str:
        """Return what the model must write for an answer, up to its stop token."""
        asked = max((number for number in range(turn) if messages[number]["role"] == "user"), default=turn - 1)
        return self._ending([QUESTION, *messages[asked + 1 : turn + 1]], tools).answer

    def _span_in(self, prompt: str, chat: list[Message], tools: Any, turn: int, written: str) -> Span | None:
        """Return where an earlier answer and a stop token stand in a row's prompt, or None if they do not."""
        answer, thinks, words = chat[turn], self._template.thinks_in(chat[-1]), written.strip()
        if self._habits.switch and self._template.thinks_in(answer) != thinks:
            return None
        ends = {start: self._stop_after(prompt, start + len(words)) for start in _occurrences(words, prompt)}
        if not any(ends.values()):
            return None
        # The same words may stand elsewhere too, as in a question, so a marker shows which are this answer.
        marked = self._template.prompt([*chat[:turn], _marked(answer), *chat[turn + 1 : -1]], tools, thinks=thinks)
        inside = _shared_length(prompt, marked)
        start = max((each for each in ends if each <= inside + len(_leading_space(prompt[inside:]))), default=None)
        if start is None or inside >= start + len(words) or not ends[start]:
            return None
        indent = _leading_space(written)
        return start - len(indent) * prompt.endswith(indent, 0, start), ends[start]

    def _stop_after(self, text: str, position: int) -> int:
        """Return where a stop token ends that follows `position` after nothing but space, or 0 if none does."""
        found = self._stop.match(text, position + len(_leading_space(text[position : position + 1000])))
        return found.end() if found else 0

    @cached_property
    def _after_a_call(self) -> str:
        """The stop token that stands between a call and its result, for a template that ends no turn with one."""
        call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"of": MARK}}}
        chat: list[Message] = [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": MARK, "tool_call_id": "call00001"},
        ]
        try:
            found = self._stop.search("".join(self._template.render(chat).split(MARK)[1:2]))
        except Unusable:
            found = None
        return found[0] if found else self._turn_end


def _marked(answer: Message) -> Message:
    """Return the answer with a marker at the start of its first call's name, or else of its words."""
    if "tool_calls" not in answer:
        return {**answer, "content": MARK + answer["content"]}
    first, *others = answer["tool_calls"]
    function = {**first["function"], "name": MARK + first["function"]["name"]}
    return {**answer, "tool_calls": [{**first, "function": function}, *others]}


def _before_tag(text: str, position: int) -> int:
    """Move a position that falls within a tag, such as <tool_call>, back to the tag's start."""
    tag = re.search(r"<[^<>\s]*$", text[max(position - 40, 0) : position])
    return position - len(tag[0]) if tag else position


def _occurrences(words: str, text: str) -> Iterator[int]:
    start = -1
    while words and (start := text.find(words, start + 1)) >= 0:
        yield start


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts, not paths)
