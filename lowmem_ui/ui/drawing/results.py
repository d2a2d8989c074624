"""Draws chat transcripts, export plans and exports."""

from __future__ import annotations

from collections.abc import Callable
from html import escape
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from lowmem_ui.ui.drawing.html import Kind, bar, exchange, figures, message, panel, quiet
from lowmem_ui.words import in_words, phase_in_words

if TYPE_CHECKING:
    from lowmem_ui.exports.background import ExportStatus
    from lowmem_ui.exports.pipeline import Exported, ExportPlan

_NUM_EXPORTS = 8
_KINDS: dict[str, Kind] = {
    "same": "good",
    "close": "good",
    "weakened": "warning",
    "other_base": "warning",
    "lost": "problem",
}
_FORMATS = {"adapter": "Adapter", "merged": "Merged", "nf4": "Merged, NF4", "int8": "Merged, int8", "gguf": "GGUF"}


def transcript(turns: list[dict[str, Any]]) -> str:
    if not turns:
        return panel(
            quiet("Ask something that your data did not, and see how the tuning answers beside the base model.")
        )
    parts = []
    for turn in turns:
        title = "Tuned" if turn.get("strength", 1) == 1 else f"Tuned, at strength {turn['strength']:g}"
        others = {name: turn[side] for side, name in (("beside", "Beside it"), ("base", "Base")) if turn[side]}
        tuned = turn["tuned"] or (turn["activity"] and f"{turn['activity']}...")
        parts.append(exchange("You", turn["prompt"], {title: tuned, **others}))
    speed = turns[-1].get("tokens_per_second")
    note = f"{speed:.1f} tokens a second. The model frees its memory after two idle minutes." if speed else ""
    return panel(*parts, quiet(note), message(turns[-1].get("advice", ""), "warning"))


def export_plan(plan: ExportPlan, *, adds_to_ollama: bool) -> str:
    values = {
        "Format": _FORMATS[plan["to"]],
        "Size, about": in_words(plan["size_bytes"]),
        "Free space": in_words(plan["free_bytes"]),
    }
    values |= {"Download": in_words(plan["download_bytes"])} if plan["download_bytes"] else {}
    where = f"It goes to {plan['folder']}{', and into Ollama' * adds_to_ollama}."
    return panel(
        figures({**values, "Device": plan["device"].replace("cpu", "CPU")}), quiet(plan["device_reason"]), quiet(where)
    )


def exports(entries: list[ExportStatus], link: Callable[[str], str]) -> str:
    cards = [_export(entry, link) for entry in entries[:_NUM_EXPORTS]]
    return f"<div class='lowmem-stack'>{''.join(cards)}</div>" if cards else quiet("There are none yet.")


def _export(entry: ExportStatus, link: Callable[[str], str]) -> str:
    name, phase, result = f"<b>{escape(PurePath(entry['folder']).name)}</b>", entry["phase"], entry["result"]
    if entry["state"] == "running":
        share = phase["done"] / phase["total"] if phase and phase["total"] else 0
        return panel(name, bar({"ours": share}), quiet(phase_in_words(phase) if phase else "Starting"))
    if result is None:
        return panel(
            name, message(entry["error"], "problem") if entry["error"] else quiet("Cancelled. Nothing is left of it.")
        )
    download = f"<a href='{link(entry['folder'])}' download>Download ({in_words(result['size_bytes'])})</a>"
    return panel(
        f"<div class='lowmem-ends'>{name}{download}</div>", verdict(result), message(entry["error"] or "", "problem")
    )


def verdict(result: Exported) -> str:
    check = message(result["check"]["text"], _KINDS.get(result["check"]["verdict"], "plain"))
    return check + message(result["usage"]) + "".join(map(quiet, [f"It is in {result['folder']}", *result["notes"]]))
