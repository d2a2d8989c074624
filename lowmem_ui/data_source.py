"""A source of data as users write it: a path or a Hub name, and perhaps settings that hold for it alone.

For example, `chat.txt::speaker=Bo::weight=2`. The page uses this too, so it imports nothing of ours.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

COLUMNS = ("prompt_column", "answer_column", "context_column", "text_column", "chosen_column", "rejected_column")
READING = ("sheet", "encoding", "read_as")
OWN_SETTINGS = (*COLUMNS, "speaker", *READING, "weight")

_BEFORE_A_SETTING = re.compile(r"::(?=\s*[\w-]+\s*=)")


class Source(NamedTuple):
    name: str
    settings: Mapping[str, str]

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> "Source":
        name, *pairs = _BEFORE_A_SETTING.split(text := os.fspath(text))
        if not pairs or os.path.lexists(text):
            return cls(text, {})
        parts = (pair.partition("=") for pair in pairs)
        return cls(name, {key.strip().lower().replace("-", "_"): value.strip() for key, _, value in parts})

    def __str__(self) -> str:
        return "::".join([self.name, *(f"{key}={value}" for key, value in self.settings.items())])
