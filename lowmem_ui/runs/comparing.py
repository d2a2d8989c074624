"""Compares several runs: their loss curves, and the settings in which they differ."""

from typing import Any, TypedDict

from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.history import Evaluation
from lowmem_ui.runs.status import read_brief_status, read_overview


class Curves(TypedDict):
    name: str
    folder: str
    curve: list[list[float]]  # Step and training loss, in at most 300 points.
    eval_losses: list[Evaluation]


class Comparison(TypedDict):
    runs: list[Curves]
    differences: dict[str, list[Any]]  # For each setting that differs, its value in each run.
    have_same_data: bool  # If not, their losses measure different things.


def compare(runs: list[RunFolder]) -> Comparison:
    records = [run.record for run in runs]
    settings = [
        {"model": each.base.name, "data": each.data_name, "start_from": each.start_from, **each.recipe.model_dump()}
        for each in records
    ]
    values = {name: [each[name] for each in settings] for name in settings[0]}
    return {
        "runs": [_curves(run) for run in runs],
        "differences": {name: found for name, found in values.items() if len(set(found)) > 1},
        "have_same_data": len({record.data_hash for record in records}) == 1,
    }


def _curves(run: RunFolder) -> Curves:
    curve = read_overview(run)["curve"]
    evaluations = read_brief_status(run)["eval_losses"]  # The overview has only a subsample of these.
    return {"name": run.path.name, "folder": str(run.path), "curve": curve, "eval_losses": evaluations}
