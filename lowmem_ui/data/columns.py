"""Which of a row's columns holds what. Where the names leave a doubt, the user is asked."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from lowmem_ui.errors import InputError
from lowmem_ui.plan.settings import COLUMN_SETTINGS, Recipe

_NAMES = {
    "chat": "messages conversations conversation chat dialog dialogue turns",
    "prompt": "instruction instructions prompt prompts question questions query user human q problem request "
    "user_message user_input input_text",
    "context": "input inputs context passage",
    "answer": "output outputs answer answers response responses completion assistant reply a target targets gpt bot "
    "solution assistant_message assistant_response output_text target_text",
    "chosen": "chosen chosen_response chosen_answer response_chosen preferred preferred_output accepted",
    "rejected": "rejected rejected_response rejected_answer response_rejected non_preferred_output dispreferred",
    "system": "system system_prompt system_message",
    "history": "history",
    "tools": "tools functions",
    "text": "text content body document",
}
_PARTS = {name: part for part, names in _NAMES.items() for name in names.split()}
_ABOUT_A_TEXT = re.compile(
    r"(.*_)?(id|idx|index|column_1|unnamed_0|url|source|title|author|date|time|timestamp|meta|metadata|lang|language)"
)


class UnclearColumns(InputError):
    pass


@dataclass(frozen=True)
class Columns:
    """Each is a column's name as the file spells it."""

    chat: str | None = None
    prompt: str | None = None
    context: str | None = None
    answer: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    text: str | None = None


Named = tuple[tuple[str, str], ...]  # The parts that the user has named a column for.


def named_in(recipe: Recipe) -> Named:
    named = {setting.removesuffix("_column"): getattr(recipe, setting) for setting in COLUMN_SETTINGS}
    return tuple((part, name) for part, name in named.items() if name)


def plain(name: str) -> str:
    """A name without its letter case, stray spaces, invisible marks or a closing colon."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def count_known(names: Sequence[str], named: Named) -> int:
    wanted = {plain(name) for _, name in named}
    return sum(name in _PARTS or name in wanted for name in {plain(name) for name in names if len(name) < 100})


@lru_cache(maxsize=256)
def choose(names: tuple[str, ...], named: Named, method: str | None = None) -> Columns:
    given = {part: _named(names, name) for part, name in named}
    if "text" in given:
        return Columns(text=given["text"])
    found: dict[str, list[str]] = {part: [] for part in _NAMES}
    for name in names:
        if name not in given.values() and (part := _PARTS.get(plain(name))):
            found[part].append(name)
    if "b" in map(plain, names):  # Then A is one of several choices.
        found["answer"] = [name for name in found["answer"] if plain(name) != "a"]
    found |= {part: [name] for part, name in given.items()}
    if not found["prompt"]:  # With no instruction beside it, an input is the question.
        found["prompt"] = [name for name in found["context"] if plain(name).startswith("input")]
        found["context"] = [name for name in found["context"] if name not in found["prompt"]]

    def only(*parts: str) -> Columns:
        for part in parts:
            if len(found[part]) > 1:
                flag = f"--{part}-column" if f"{part}_column" in COLUMN_SETTINGS else None
                remedy = f"Choose one with {flag}, or rename the other." if flag else "Rename or remove one."
                raise UnclearColumns(f"The columns {_listed(found[part])} could each be the {part}. {remedy}")
        return Columns(**{part: found[part][0] for part in parts if found[part]})

    if method == "dpo" or (method is None and found["chosen"] and found["rejected"] and "answer" not in given):
        if not (found["chosen"] and found["rejected"]):
            raise UnclearColumns(
                f"dpo needs a chosen and a rejected answer, and the columns are {_listed(names)}. "
                "Name them with --chosen-column and --rejected-column."
            )
        found["prompt"] = found["prompt"] or found["chat"]
        return only("prompt", "context", "chosen", "rejected", "system", "history", "tools")
    if method == "sft" and found["chosen"] and not found["answer"]:
        found["prompt"] = found["prompt"] or found["chat"]
        return only("prompt", "context", "chosen", "system", "history", "tools")
    if found["chat"] and not given:
        return only("chat", "system", "tools")
    if found["prompt"] and found["answer"]:
        return only("prompt", "context", "answer", "system", "history", "tools")
    others = [name for name in names if name not in found["text"] and not _ABOUT_A_TEXT.fullmatch(plain(name))]
    if found["text"] and not others and not given:
        return only("text")
    raise UnclearColumns(
        f"It is not clear what to learn from the columns {_listed(names)}. Name the question and the answer with "
        "--prompt-column and --answer-column, or a column of plain text with --text-column. "
        "For a table with no header row, give the columns' numbers."
    )


def _named(names: tuple[str, ...], wanted: str) -> str:
    matches = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
    if len(matches) != 1:
        problem = "is more than one column" if matches else "is no column"
        raise UnclearColumns(f'There {problem} called "{wanted}". The columns are {_listed(names)}.')
    return matches[0]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{name.strip()[:40]}"' for name in names[:20])
