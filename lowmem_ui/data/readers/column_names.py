"""The names that columns usually have, by which a reader tells a header from a title or a row."""

import re
import unicodedata
from collections.abc import Sequence

from lowmem_ui.settings.schema import COLUMN_SETTINGS, Recipe

NAMES = {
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


PARTS = {name: part for part, names in NAMES.items() for name in names.split()}


Named = tuple[tuple[str, str], ...]  # The columns that the user has named, as pairs such as ("prompt", "Question").


def named_in(recipe: Recipe) -> Named:
    named = {setting.removesuffix("_column"): getattr(recipe, setting) for setting in COLUMN_SETTINGS}
    return tuple((part, name) for part, name in named.items() if name)


def plain(name: str) -> str:
    """Normalise a name for comparison, ignoring letter case, stray spaces, invisible marks and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())) or name.strip()


def count_known(names: Sequence[str], named: Named) -> int:
    """Count the distinct `names` that are usual column names or that the user has named."""
    wanted = {plain(name) for _, name in named}
    return sum(name in PARTS or name in wanted for name in {plain(name) for name in names if len(name) < 100})
