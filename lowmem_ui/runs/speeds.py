"""How many tokens a second some weights have been seen to train at on this machine."""

from contextlib import suppress

from lowmem_ui import remembered
from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.settings import Quant
from lowmem_ui.runs.folder import all_runs
from lowmem_ui.runs.status import read_brief_status


def note(base: Base, quant: Quant, tokens_per_second: float) -> None:
    remembered.write(_key(base, quant), tokens_per_second)


def measured(base: Base, quant: Quant) -> float | None:
    """In a trial, or else in their latest run."""
    if speed := remembered.read(_key(base, quant)):
        return float(speed)
    for run in all_runs():
        with suppress(InputError):
            is_alike = (run.record.base, run.record.recipe.quant) == (base, quant)
            if is_alike and (speed := read_brief_status(run)["tokens_per_second"]):
                return float(speed)
    return None


def _key(base: Base, quant: Quant) -> str:
    return f"speed of {base.revision} in {quant}"
