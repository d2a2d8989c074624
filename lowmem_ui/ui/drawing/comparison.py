"""Several runs: their curves in one chart, and a table of what differs."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from lowmem_ui.ui.drawing.chart import Points, loss_chart, smoothed
from lowmem_ui.ui.drawing.html import message, panel
from lowmem_ui.words import OTHER_DATA, comparison_in_words

if TYPE_CHECKING:
    from lowmem_ui.runs.comparing import Comparison

_KINDS = ("solid", "dashed", "dotted", "dash-dotted")
MOST_RUNS = len(_KINDS)


def comparison(compared: Comparison) -> str:
    runs = compared["runs"]
    training = [smoothed(run["curve"]) for run in runs]
    held_out: list[Points] = [[(each["step"], each["loss"]) for each in run["eval_losses"]] for run in runs]
    charts = []
    for title, curves in (("Training loss, smoothed", training), ("Held-out loss", held_out)):
        points = [point for curve in curves for point in curve]
        chart = loss_chart(title, round(max((step for step, _ in points), default=1)), points)
        for run, curve, kind in zip(runs, curves, _KINDS, strict=False):
            chart.line(curve, kind, run["name"])
        charts.append(chart.html())
    head = "".join(f"<th scope='col'>{escape(run['name'])}</th>" for run in runs)
    rows = "".join(
        f"<tr><th scope='row'>{title}</th>{''.join(f'<td>{escape(value)}</td>' for value in values)}</tr>"
        for title, values in comparison_in_words(compared).items()
    )
    return panel(
        f"<div class='lowmem-pair'>{''.join(charts)}</div>",
        f"<table><tr><td></td>{head}</tr>{rows}</table>",
        message("" if compared["have_same_data"] else OTHER_DATA, "warning"),
    )
