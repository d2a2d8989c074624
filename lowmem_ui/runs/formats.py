"""The version of what a run stores. A release reads its own format and every older one, and refuses a newer one.

Raise `FORMAT` with any change that an older release would misread, such as a new setting of the recipe or the budget.
Migrate in `read_stored`, and add the new format to tests/stored/ with scripts/store_runs.py.
"""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lowmem_ui.errors import InputError
from lowmem_ui.models.base import read_json

FORMAT = 2
_Stored = TypeVar("_Stored", bound=BaseModel)


class NewerFormat(InputError):
    code = "newer_format"


def read_stored(kind: type[_Stored], path: Path, remedy: str) -> _Stored:
    """Read a stored JSON file as `kind`, refusing a newer format. `remedy` is the advice given if it is damaged."""
    damaged = InputError(f"{path} is damaged. {remedy}")
    try:
        content = read_json(path)
    except InputError:
        raise damaged from None
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise NewerFormat(
            f"{path.parent} was made by a newer lowmem_ui: it has format {version}, and this one reads up to {FORMAT}. "
            "Nothing in it was changed. Update lowmem_ui to open it."
        )
    try:
        return kind.model_validate({**content, "format": FORMAT})
    except ValidationError:
        raise damaged from None
