"""Draws the content of the Browse dialog. browser/browse.js acts on its buttons."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from lowmem_ui.ui.drawing.html import heading, message, quiet

if TYPE_CHECKING:
    from lowmem_ui.api.browsing import Entry, Listing, Wanted

_TITLES = {
    "model": "Choose a model's folder",
    "adapter": "Choose an adapter or a run",
    "run": "Choose a run's backup",
    "data": "Choose a file or a folder",
    "folder": "Choose a folder",
    "new-folder": "Choose where to make a new folder",
}


def dialog(listing: Listing, wanted: Wanted) -> str:
    folder, choice = listing["folder"], listing["choice"]
    places = {**({"↑ Up": listing["parent"]} if listing["parent"] else {}), **listing["places"]}
    entries = "".join(map(_entry, listing["entries"]))
    choose = _button("choose", choice, "Choose this folder" if choice == folder else f"Use {choice}") if choice else ""
    return (
        f"<div class='lowmem-stack'>{heading(_TITLES[wanted])}"
        f"<div class='lowmem-buttons'>{''.join(_button('open', path, title) for title, path in places.items())}</div>"
        f"<b>{escape(folder)}</b>{message(listing['problem'], 'warning')}"
        f"<ul class='lowmem-entries'>{entries or quiet('There is nothing here to open.')}</ul>"
        f"<div class='lowmem-buttons'>{choose}{_button('close', 'yes', 'Close')}</div></div>"
    )


def _entry(entry: Entry) -> str:
    button = _button("choose" if entry["is_choice"] else "open", entry["path"], entry["name"])
    return f"<li>{button}<small>{entry['kind'].capitalize()}</small></li>"


def _button(effect: str, path: str, title: str) -> str:
    return f"<button class='lowmem-button' data-{effect}='{escape(path)}'>{escape(title)}</button>"
