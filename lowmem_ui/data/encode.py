"""From examples to tokens and labels, through the model's own tokenizer and chat template.

This imports transformers, and so runs only in a job's process.
"""

import os
from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateError

from lowmem_ui.data.examples import Example, Message
from lowmem_ui.data.tokens import IGNORED
from lowmem_ui.errors import InputError

# For a base model with no template. It needs no new tokens, which an adapter could not learn.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)
_MARK = "\U0010fffd"  # A private-use character, which no answer begins or ends with.


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are texts, not paths)


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.used_plain_template = False
        self.tokenizer.chat_template = self.tokenizer.chat_template or PLAIN_TEMPLATE
        self.num_cut = 0
        self._max_length = max_length
        added = self.tokenizer.added_tokens_decoder
        self._special_ids = {number for number, token in added.items() if token.special} | {self.tokenizer.eos_token_id}

    def encode(self, place: str, example: Example) -> Iterator[Example]:
        """The example as training sees it: a chat cut to length, or a text in windows."""
        if "text" in example:
            yield from self._windows(example["text"])
            return
        try:
            input_ids, labels = self._chat(example["messages"])
        except TemplateError as error:
            raise InputError(f"{place}: the model's chat template refuses this chat ({error}). Change it.") from None
        self.used_plain_template = self.tokenizer.chat_template == PLAIN_TEMPLATE
        self.num_cut += len(input_ids) > self._max_length
        yield {**example, "input_ids": input_ids[: self._max_length], "labels": labels[: self._max_length]}

    def _chat(self, messages: list[Message]) -> tuple[list[int], list[int]]:
        if not messages:
            return [], []
        text = self._render(messages)
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        input_ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
        labels = [IGNORED] * len(input_ids)
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or not message["content"].strip():
                continue
            start, stop = self._answer_span(messages, turn, text)
            learned = [i for i, (first, last) in enumerate(offsets) if first < stop and max(last, first + 1) > start]
            if not learned:
                continue
            # The end token follows the answer, in some templates after a space.
            rest = range(learned[-1] + 1, len(input_ids))
            after = next((i for i in rest if text[slice(*offsets[i])].strip()), None)
            end = after if after is not None and input_ids[after] in self._special_ids else learned[-1]
            labels[learned[0] : end + 1] = input_ids[learned[0] : end + 1]
        return input_ids, [IGNORED, *labels[1:]]

    def _answer_span(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        """Where a turn's words lie in the rendered chat: where it differs from one with a mark in their place.

        Rendering the turns one by one would not do, since templates trim text and treat the last turn differently.
        """
        marked = self._render([*messages[:turn], {"role": "assistant", "content": _MARK}, *messages[turn + 1 :]])
        start = _shared_length(text, marked)
        return start, len(text) - _shared_length(text[start:][::-1], marked[start:][::-1])

    def _render(self, messages: list[Message]) -> str:
        text: str = self.tokenizer.apply_chat_template(messages, tokenize=False)
        return text

    def _windows(self, text: str) -> Iterator[Example]:
        """Each window starts as the model expects a text to. Only the last ends with the end token."""
        if not text.strip():
            yield {"text": text, "input_ids": [], "labels": []}
            return
        bos = self.tokenizer.bos_token_id
        opening = [bos] if self.tokenizer.encode("text")[0] == bos else []
        encoding = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = [*encoding["input_ids"], self.tokenizer.eos_token_id]
        starts = [0, *(first for first, _ in encoding["offset_mapping"][1:]), len(text), len(text)]
        size = self._max_length - len(opening)
        for at in range(0, len(tokens), size):
            input_ids = opening + tokens[at : at + size]
            words = text[starts[at] : starts[min(at + size, len(tokens))]]
            if words:
                yield {"text": words, "input_ids": input_ids, "labels": [IGNORED, *input_ids[1:]]}
