"""Draws the list of all runs."""

from __future__ import annotations

import time
from html import escape
from pathlib import PurePath
from typing import TYPE_CHECKING

from lowmem_ui.ui.drawing.html import button, message, quiet, tick_box
from lowmem_ui.ui.drawing.run import badge
from lowmem_ui.words import counted

if TYPE_CHECKING:
    from lowmem_ui.runs.listing import RunSummary


def table(shown: list[RunSummary], selected: list[str], num_found: int, num_runs: int, problems: list[str]) -> str:
    warnings = "".join(message(problem, "warning") for problem in problems)
    if not shown:
        return quiet("No run has those words." if num_runs else "" if problems else "There are none yet.") + warnings
    is_all = bool(selected) and len(selected) == sum(not run["is_live"] for run in shown)
    count = f"{len(shown):,} of {counted(num_found, 'run')}" + " found" * (num_found < num_runs)
    head = f"<li>{tick_box('select-run', '', 'Select all that are shown', is_all)}<small>{count}</small></li>"
    rows = "".join(_row(run, run["folder"] in selected) for run in shown)
    return f"<ul class='lowmem-table'>{head}{rows}</ul>{warnings}"


def _row(run: RunSummary, is_selected: bool) -> str:
    """Draw one run. A live run's row has nothing that changes by the second, since a redraw can swallow a click."""
    if run["is_live"]:
        tick, steps, when = "<span></span>", counted(run["total_steps"], "step"), "Now"
    else:
        tick = tick_box("select-run", run["folder"], f"Select {run['name']}", is_selected)
        steps, when = (
            f"{run['step']:,} of {run['total_steps']:,}",
            time.strftime("%d %b %Y", time.localtime(run["active_at"])),
        )
    return (
        f"<li>{tick}<div>{button('show-run', run['folder'], run['name'])}{quiet(run['note'])}</div>"
        f"<div>{escape(PurePath(run['model']).name)}{quiet(run['data_name'])}</div>"
        f"<div>{steps}{quiet(when)}</div><span>{badge(run)}</span></li>"
    )
