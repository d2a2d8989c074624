"""The HTML building blocks that the other drawing modules share."""

from collections.abc import Mapping
from html import escape
from typing import Literal

from lowmem_ui.ui.drawing.labels import for_the_page
from lowmem_ui.words import counted

Kind = Literal["plain", "good", "warning", "problem"]
_SIGNS = {"plain": "", "good": "&#10003;", "warning": "!", "problem": "&#10005;"}
_HOMES = {"vram": "VRAM", "ram": "RAM", "disk": "Disk"}


def message(text: str, kind: Kind = "plain") -> str:
    if not text:
        return ""
    sign = f"<span class='lowmem-sign' aria-hidden='true'>{_SIGNS[kind]}</span>" if _SIGNS[kind] else ""
    role = "alert" if kind == "problem" else "status"
    return f"<div class='lowmem-box lowmem-{kind}' role='{role}'>{sign}<div>{escape(for_the_page(text))}</div></div>"


def busy(text: str) -> str:
    """Draw a message about work that is under way."""
    return f"<div class='lowmem-box' role='status'><span class='lowmem-spinner'></span><div>{escape(text)}</div></div>"


def button(verb: str, subject: str, title: str, label: str = "") -> str:
    """Draw a button that sends `subject` to the `Page.action` of this verb. `label` says in full what it does."""
    described = f" aria-label='{escape(label)}' title='{escape(label)}'" if label else ""
    return f"<button class='lowmem-button' {_action(verb, subject)}{described}>{escape(title)}</button>"


def tick_box(verb: str, subject: str, label: str, is_ticked: bool) -> str:
    """Draw a checkbox whose state the app keeps, since a redraw would lose any that the browser kept."""
    return (
        f"<button class='lowmem-tick' role='checkbox' aria-checked='{str(is_ticked).lower()}' "
        f"aria-label='{escape(label)}' {_action(verb, subject)}>{'&#10003;' * is_ticked}</button>"
    )


def _action(verb: str, subject: str) -> str:
    return f"data-verb='{verb}' data-subject='{escape(subject)}'"


def heading(text: str, number: int | None = None) -> str:
    badge = f"<span class='lowmem-number'>{number}</span>" if number else ""
    return f"<h2>{badge}{escape(text)}</h2>"


def quiet(text: str) -> str:
    """Draw a paragraph of muted text."""
    return f"<p class='lowmem-quiet'>{escape(text)}</p>" if text else ""


def figures(values: Mapping[str, object]) -> str:
    """Draw a grid of labelled values, with a dash for any that is missing."""
    cells = (f"<div><small>{name}</small><b>{escape(str(value or '–'))}</b></div>" for name, value in values.items())  # noqa: RUF001
    return f"<div class='lowmem-figures'>{''.join(cells)}</div>"


def bar(shares: Mapping[str, float]) -> str:
    parts = (f"<span class='lowmem-{name}' style='width:{100 * share:.1f}%'></span>" for name, share in shares.items())
    return f"<div class='lowmem-bar' aria-hidden='true'>{''.join(parts)}</div>"


def layers(split: Mapping[str, int]) -> str:
    """Draw where the model's layers are kept: a lane each for VRAM, RAM and disk, with a block for each layer."""
    total = sum(split.values())
    lanes = (
        f"<small>{title}</small><div class='lowmem-lane lowmem-in-{home}' style='--layers:{total}'>"
        f"{'<i></i>' * split[home]}</div><small>{counted(split[home], 'layer')}</small>"
        for home, title in _HOMES.items()
    )
    return (
        f"<div class='lowmem-layers' role='group' aria-label='Where the layers live'>{''.join(lanes)}</div>"
        if total
        else ""
    )


def panel(*parts: str) -> str:
    return f"<div class='lowmem-panel'>{''.join(parts)}</div>"


def stack(cards: list[str]) -> str:
    return f"<div class='lowmem-stack'>{''.join(cards)}</div>" if cards else ""


def exchange(asker: str, prompt: str, answers: Mapping[str, str], reasoning: Mapping[str, str] | None = None) -> str:
    """Draw a prompt with its labelled answers side by side. An answer's reasoning is folded away once it has ended."""
    said = []
    for name, text in answers.items():
        thought = escape((reasoning or {}).get(name, ""))
        folded = thought and f"<details{' open' * (not text)}><summary>Its reasoning</summary>{thought}</details>"
        said.append(f"<div class='lowmem-said'><small>{name}</small>{folded}{escape(text)}</div>")
    asked = f"<div class='lowmem-said lowmem-asked'><small>{asker}</small>{escape(prompt)}</div>"
    return f"{asked}<div class='lowmem-pair'>{''.join(said)}</div>"
