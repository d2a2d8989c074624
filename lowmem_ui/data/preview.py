"""What a user is shown of their data before training, counted from the very examples that training gets."""

import itertools
import math
from array import array
from typing import Any, TypedDict

import numpy as np

from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.shapes.examples import Example, sides_of, size_of
from lowmem_ui.data.tokens.rows import IGNORED
from lowmem_ui.errors import InputError

_NUM_SHOWN, _NUM_BARS = 5, 12
_MOST_SHOWN_CHARACTERS = 1500


class Stretch(TypedDict):
    """A span of an example's text that is either all learned or all left out of the loss."""

    text: str
    learned: bool


class Shown(TypedDict):
    """An example as the preview shows it."""

    place: str
    stretches: list[Stretch]


class Bar(TypedDict):
    up_to: int
    count: int


class Preview(TypedDict):
    files: list[dict[str, str]]  # Each one's name, and how it was read.
    columns: dict[str, str]  # The name of the column used for each part, such as the prompt and the answer.
    method: str  # The name of the objective that the data is read for.
    examples: list[Shown]
    is_estimate: bool  # Large data is judged by its beginning, and the totals are scaled up.
    num_examples: int
    num_held_out: int
    num_tokens: int | None  # This and the next two are None without a model.
    num_learned: int | None
    max_length: int | None
    histogram: list[Bar]  # Row lengths in tokens, or without a model in characters.
    warnings: list[str]


class Tally:
    """Accumulates the preview's counts, lengths and first few examples, and notices duplicates."""

    def __init__(self, tokenizer: Any, findings: Findings) -> None:
        self._tokenizer, self._findings = tokenizer, findings
        self.lengths, self.identities = array("i"), array("q")  # The length of each row, and a hash of each example.
        self.places: list[str] = []
        self.shown: list[Shown] = []
        self.num_learned = self.num_characters = 0
        self.opening: list[int] | None = None  # The tokens with which every example begins.
        self._seen: set[int] = set()

    def add(self, place: str, example: Example) -> None:
        if len(self.places) == limits.EXAMPLES:
            raise InputError(f"The data has over {limits.EXAMPLES:,} examples, which is the limit. Give a part of it.")
        sides = sides_of(example)
        identity = hash(tuple(tuple(side["input_ids"]) for side in sides) if "input_ids" in example else repr(example))
        if identity in self._seen:
            self._findings.add("Found {} of an earlier example. Each copy is learned again.", place, "duplicate")
        self._seen.add(identity)
        self.identities.append(identity)
        self.places.append(place)
        self.num_characters += size_of(example)
        for side, title in zip(sides, (", chosen", ", rejected") if len(sides) > 1 else ("",), strict=True):
            self._add_row(side)
            if len(self.places) <= _NUM_SHOWN // len(sides):
                self.shown.append({"place": place + title, "stretches": self._stretches(side)})

    def _add_row(self, example: Example) -> None:
        ids = example.get("input_ids", [])
        self.opening = ids if self.opening is None else self.opening
        while ids[: len(self.opening)] != self.opening:
            self.opening = self.opening[: min(len(self.opening) - 1, len(ids))]
        self.lengths.append(len(ids) if "input_ids" in example else size_of(example))
        self.num_learned += len(labels := example.get("labels", [])) - labels.count(IGNORED)

    def histogram(self, scale: float) -> list[Bar]:
        below = min(self.lengths) - 1
        width = math.ceil((max(self.lengths) - below) / _NUM_BARS)
        counts = np.bincount((np.array(self.lengths) - below - 1) // width).tolist()
        return [{"up_to": below + width * bar, "count": round(count * scale)} for bar, count in enumerate(counts, 1)]

    def _stretches(self, example: Example) -> list[Stretch]:
        if "input_ids" in example:
            pairs = zip(example["input_ids"], example["labels"], strict=True)
            runs = itertools.groupby(pairs, lambda pair: pair[1] != IGNORED)
            parts = [(self._tokenizer.decode([token for token, _ in run]), learned) for learned, run in runs]
        else:
            parts = [(example["text"], True)] if "text" in example else []
            for turn in example.get("messages", []):
                calls = "".join(f"(calls {call['function']['name']})" for call in turn.get("tool_calls", []))
                is_learned = turn["role"] == "assistant" and turn.get("weight") != 0
                parts += [(f"{turn['role']}: ", False), (f"{turn['content']}{calls}\n", is_learned)]
        return [{"text": _shortened(text), "learned": learned} for text, learned in parts[:40]]


def _shortened(text: str) -> str:
    half = _MOST_SHOWN_CHARACTERS // 2
    return text if len(text) <= _MOST_SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
