"""The API's results as HTML. Every piece of text from outside is escaped here, so that it stays text."""

from html import escape
from typing import Any

from lowmem_ui.ui.curve import loss_curve
from lowmem_ui.words import counted, duration_in_words, in_words, split_in_words

_NUM_NOTES = 6
_EXPLANATIONS = {
    "stopped": "Saved and stopped. Resume goes on from here.",
    "interrupted": "The machine or the run's process went down. Resume goes on from the last checkpoint.",
    "finished": "The adapter is ready. Export it to get a model that other programs load.",
}


def message(text: str, *, problem: bool = False) -> str:
    if not text:
        return ""
    kind = "class='lowmem-box lowmem-problem' role='alert'" if problem else "class='lowmem-box' role='status'"
    return f"<div {kind}>{escape(text)}</div>"


def gauge(reading: dict[str, Any]) -> str:
    cards = [_meter(f"VRAM, {card['name']}", card) for card in reading["cards"]]
    no_card = "<div><b>VRAM</b><div class='lowmem-bar'></div><small>No NVIDIA card found. The CPU trains.</small></div>"
    meters = [*(cards or [no_card]), _meter("RAM", reading["ram"]), _meter("Disk", reading["disk"], with_ours=False)]
    return f"<div class='lowmem-meters'>{''.join(meters)}</div>{message(reading['warning'] or '', problem=True)}"


def plan(result: dict[str, Any]) -> str:
    if not result["fits"]:
        return message(f"It does not fit. {result['advice']}", problem=True)
    peaks = [
        f"{in_words(result[f'{pool}_bytes'])} of {pool.upper()}" for pool in ("vram", "ram") if result[f"{pool}_bytes"]
    ]
    time = f", about {duration_in_words(result['seconds'])}" if result["seconds"] else ""
    download = f", with a download of {in_words(result['download_bytes'])}" if result["download_bytes"] else ""
    lines = [
        f"It fits, in {' and '.join(peaks)}.",
        f"{split_in_words(result['layers'])}.",
        f"{counted(result['total_steps'], 'step')} on {result['device']}{time}.",
        f"Disk: {in_words(result['disk_bytes'])}{download}.",
        *result["warnings"],
    ]
    return message("\n".join(lines))


def status(run: dict[str, Any]) -> str:
    is_training = run["state"] == "running"
    evaluations, seconds_left, interval = run["eval_losses"], run["seconds_left"], run["save_interval_seconds"]
    figures = {
        "Step": f"{run['step']:,} of {run['total_steps']:,}",
        "Loss": run["losses"] and f"{run['losses'][-1]:.3f}",
        "Held-out loss": evaluations and f"{evaluations[-1]['loss']:.3f}",
        "Speed": run["tokens_per_second"] and f"{run['tokens_per_second']:,.0f} tokens/s",
        "Time left": is_training and seconds_left is not None and duration_in_words(seconds_left),
    }
    saving = f"; saving every {duration_in_words(interval)}" if interval else ""
    detail = (
        f"{split_in_words(run['layers'])}{saving}." if is_training else _EXPLANATIONS.get(run["state"], run["activity"])
    )
    cells = "".join(f"<div><small>{name}</small><b>{value or '&ndash;'}</b></div>" for name, value in figures.items())
    notes = "".join(
        f"<li>Step {note['step']}: {escape(note['text'])}</li>" for note in run["notes"][: -_NUM_NOTES - 1 : -1]
    )
    return (
        f"<p><b class='lowmem-state lowmem-{run['state']}'>{run['state'].capitalize()}</b> {escape(detail)}</p>"
        f"<div class='lowmem-figures'>{cells}</div>"
        f"{loss_curve(run['losses'], evaluations, run['total_steps'])}<ul class='lowmem-notes'>{notes}</ul>"
    )


def _meter(title: str, meter: dict[str, Any], *, with_ours: bool = True) -> str:
    bar = "".join(
        f"<span class='lowmem-{part}' style='width:{100 * meter[f'{part}_bytes'] / meter['total_bytes']:.1f}%'></span>"
        for part in ("ours", "others")
    )
    used = f"Ours {in_words(meter['ours_bytes'])}, others {in_words(meter['others_bytes'])}, " if with_ours else ""
    words = f"{used}{in_words(meter['free_bytes'])} free of {in_words(meter['total_bytes'])}"
    return f"<div><b>{escape(title)}</b><div class='lowmem-bar'>{bar}</div><small>{words}</small></div>"
