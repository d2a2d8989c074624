"""From examples to tokens and labels, through the model's own tokenizer and chat template."""

import bisect
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lowmem_ui.data.findings import Findings, Unusable
from lowmem_ui.data.readers.rows import Message
from lowmem_ui.data.shapes.examples import Example, sides_of, size_of
from lowmem_ui.data.tokens.rows import IGNORED
from lowmem_ui.data.tokens.template import Template
from lowmem_ui.models.tokenizer import MARK, end_tokens, special_ids

# A chat is cut to this many characters per token of max_length before it is tokenised, since tokenising takes about 100
# bytes of memory for each byte of text.
_MOST_CHARACTERS_A_TOKEN = 32
# Where a text may be split, best first: after a paragraph, a line, a sentence or a word.
_BOUNDARIES = [re.compile(end) for end in (r"\n[ \t]*\n+", r"\n", r"[.!?](?= )|\u3002", r"(?<=\S)(?= )")]


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        generation: Mapping[str, Any],
        max_length: int,
        findings: Findings,
        *,
        learn_prompts: bool = False,
    ) -> None:
        self.tokenizer, self.max_length, self.findings = tokenizer, max_length, findings
        self.template = Template(tokenizer, findings)
        self.end_tokens = end_tokens(tokenizer, generation)
        self._learn_prompts = learn_prompts
        self._inner = tokenizer.backend_tokenizer
        self._inner.no_truncation()
        self._inner.no_padding()
        self._opening = [tokenizer.bos_token_id] if tokenizer.encode("text")[0] == tokenizer.bos_token_id else []
        self._special = re.compile(
            "|".join(map(re.escape, tokenizer.convert_ids_to_tokens(sorted(special_ids(tokenizer)))))
        )

    def encode(self, place: str, example: Example) -> Iterator[Example]:
        """Yield the example with its tokens and labels, split into as many pieces as max_length requires."""
        if "text" in example:
            yield from self._windows(example["text"])
            return
        if any(self._special.search(message["content"]) for message in example["messages"]):
            self.findings.add("The model's own special tokens are typed out in {}, and act as such.", place, "chat")
        try:
            for piece in [self._preference(place, example)] if "rejected" in example else self._pieces(place, example):
                empty = next((side for side in sides_of(piece) if set(side["labels"]) == {IGNORED}), None)
                if empty is None:
                    yield piece
                elif len(empty["input_ids"]) < self.max_length and size_of(empty) < self._most_characters:
                    self.findings.skip(place, "it has no answer to learn")
                else:
                    reason = f"the prompt fills max_length ({self.max_length} tokens) before the answer begins"
                    self.findings.skip(place, f"{reason}; raise max_length, or shorten it")
        except Unusable as reason:
            self.findings.skip(place, str(reason))

    def length_of(self, example: Example) -> int:
        """Return a chat's length in tokens, or for a very long chat an estimate that shows it to be too long."""
        suited = self.template.suited(example)
        text = self.template.render(suited["messages"], suited.get("tools"))
        return max(len(self._tokens(text[: self._most_characters])), len(text) // _MOST_CHARACTERS_A_TOKEN)

    @property
    def _most_characters(self) -> int:
        return self.max_length * _MOST_CHARACTERS_A_TOKEN

    def _pieces(self, place: str, example: Example) -> Iterator[Example]:
        """Tokenise a chat, splitting a long one before user turns. Each piece keeps the system prompt and the tools."""
        messages = example["messages"]
        system = messages[:1] if messages[0]["role"] == "system" else []
        starts = [
            n
            for n in range(1, len(messages))
            if (messages[n - 1]["role"], messages[n]["role"]) == ("assistant", "user")
        ]
        edges = [len(system), *starts, len(messages)]

        def between(first: int, last: int) -> Example:
            return {**example, "messages": system + messages[edges[first] : edges[last]]}

        def is_too_long(first: int, last: int) -> bool:
            return self.length_of(between(first, last)) > self.max_length

        first, end = 0, len(edges) - 1
        if end == 1 or not is_too_long(0, end):
            yield self._chat(place, example)
            return
        self.findings.add(
            f"Split {{}} between turns, to fit max_length ({self.max_length} tokens).", place, "long chat"
        )
        while first < end:
            reach = 2
            while first + reach < end and not is_too_long(first, first + reach):
                reach *= 2
            candidates = range(first + 2, min(first + reach, end) + 1)
            last = first + 1 + bisect.bisect(candidates, False, key=partial(is_too_long, first))
            if any(message["role"] == "assistant" for message in messages[edges[first] : edges[last]]):
                yield self._chat(place, between(first, last))
            first = last

    def _preference(self, place: str, example: Example) -> Example:
        """Tokenise both sides of a preference pair. A pair is never split, since only its ending tells them apart."""
        chosen, rejected = (self._chat(place, side) for side in sides_of(example))
        if chosen["input_ids"] == rejected["input_ids"] and set(chosen["labels"]) != {IGNORED}:
            raise Unusable(f"its two answers do not differ within max_length ({self.max_length} tokens)")
        return {**chosen, "rejected": rejected}

    def _chat(self, place: str, example: Example) -> Example:
        example = self.template.suited(example)
        messages, tools = example["messages"], example.get("tools")
        text = self.template.render(messages, tools)
        squeezed = "".join(text.split())
        if any(
            "".join(message["content"].split()) not in squeezed for message in messages if message["role"] != "tool"
        ):
            self.findings.add(
                "The model's template leaves out some words, such as earlier reasoning, of {}.", place, "chat"
            )
        encoding = self._tokens(text[: self._most_characters])
        input_ids, offsets = encoding.ids, encoding.offsets
        labels = list(input_ids) if self._learn_prompts else [IGNORED] * len(input_ids)
        for turn, message in enumerate(messages):
            has_words = message["content"].strip() or "tool_calls" in message
            if message["role"] == "assistant" and has_words and message.get("weight") != 0:
                learned = self._with_end(self._answer_span(messages, tools, turn, text), text, input_ids, offsets)
                labels[learned] = input_ids[learned]
        kept, lost = (set(part) - {IGNORED} for part in (labels[: self.max_length], labels[self.max_length :]))
        if kept and (lost or len(text) > self._most_characters):
            sentence = f"Cut {{}} at max_length ({self.max_length} tokens). Raise it to learn their endings."
            self.findings.add(sentence, place, "chat")
        return {**example, "input_ids": input_ids[: self.max_length], "labels": [IGNORED, *labels[1 : self.max_length]]}

    def _answer_span(self, messages: list[Message], tools: Any, turn: int, text: str) -> tuple[int, int]:
        """Return the span of characters that a turn's answer takes up in the rendered chat.

        It is where the chat differs from one rendered with a marker in place of that answer. Rendering the turns one by
        one would not do, since templates trim text and treat the last turn differently.
        """
        marked = self.template.render(
            [*messages[:turn], {"role": "assistant", "content": MARK}, *messages[turn + 1 :]], tools
        )
        start = _shared_length(text, marked)
        stop = len(text) - _shared_length(text[start:][::-1], marked[start:][::-1])
        if start < marked.find(MARK) and text[:start].rstrip().endswith("<think>"):
            start = text.rindex("<think>", 0, start)  # The answer has reasoning, so its opening tag is learned too.
        return start, stop

    def _with_end(
        self, span: tuple[int, int], text: str, input_ids: list[int], offsets: list[tuple[int, int]]
    ) -> slice:
        """Return the slice of tokens that overlap a span of characters, extended over an end token that follows.

        Some templates put a space before the end token.
        """
        first = bisect.bisect_right(offsets, span[0], key=lambda offset: max(offset[1], offset[0] + 1))
        stop = bisect.bisect_left(offsets, span[1], key=lambda offset: offset[0])
        if first >= stop:
            return slice(0, 0)
        after = next((n for n in range(stop, len(offsets)) if text[slice(*offsets[n])].strip()), None)
        is_ended = (
            after is not None and input_ids[after] in self.end_tokens and input_ids[stop - 1] not in self.end_tokens
        )
        return slice(first, after + 1 if after is not None and is_ended else stop)

    def _windows(self, text: str) -> Iterator[Example]:
        """Split plain text into tokenised windows that fit max_length.

        Each starts with the BOS token if the model expects one. Only the last ends with the end token.
        """
        room, at, end = max(self.max_length - len(self._opening) - 1, 1), 0, len(text.rstrip())
        while at < end:
            words = text[at : at + 8 * room]
            encoding = self._tokens(words)
            runs_on = at + len(words) < len(text)
            while (runs_on or len(encoding) > room) and len(words) > 1:
                limit = encoding.offsets[room][0] if len(encoding) > room else len(words)
                words = _up_to_a_boundary(words[: min(max(limit, 1), len(words) - 1)])
                encoding, runs_on = self._tokens(words), False
            at += len(words)
            input_ids = [*self._opening, *encoding.ids, *[self.tokenizer.eos_token_id] * (at >= end)]
            if len(input_ids) > 1:
                input_ids = input_ids[: self.max_length]
                yield {"text": words, "input_ids": input_ids, "labels": [IGNORED, *input_ids[1:]]}

    def _tokens(self, text: str) -> Any:
        return self._inner.encode(text, add_special_tokens=False)


def _up_to_a_boundary(text: str) -> str:
    start = len(text) - len(text.lstrip())
    ends = ([match.end() for match in boundary.finditer(text, start)] for boundary in _BOUNDARIES)
    return text[: next(filter(None, ends), [len(text)])[-1]]


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts, not paths)
