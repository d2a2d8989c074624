"""Draws what the Train tab's form will use: its data, and each setting with the source of its value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from lowmem_ui.data_source import Source
from lowmem_ui.ui.drawing.html import button, panel, quiet
from lowmem_ui.ui.drawing.labels import label_of, value_in_words
from lowmem_ui.ui.train.form import OF_THE_FILES

if TYPE_CHECKING:
    from lowmem_ui.api.describing import UsedSetting, Value

_SOURCES = {"default": "decided for you", "origin": "the earlier run's", "preset": "the goal's", "given": "yours"}
_ALWAYS_SHOWN = ("method", "lr", "epochs", "batch_size", "max_length", "rank")
_LONGEST_VALUE = 60


def hint(value: Value) -> str:
    """Say what an empty box stands for."""
    return value_in_words(value["value"]) + f" ({_SOURCES[value['source']]})" * (value["value"] is not None)


def used(own: Mapping[str, str], settings: Mapping[str, UsedSetting], decided: Mapping[str, Any]) -> str:
    """Draw the main settings and all that differ from their defaults. `decided` has what became of those on auto."""
    cells = [_own_cell(name, own[name], "Clear") for name in own if name not in settings]
    is_counted_in_steps = settings["max_steps"]["value"] not in (None, "auto")
    for name, each in settings.items():
        is_overridden = name == "epochs" and is_counted_in_steps
        if each["source"] == "given":
            text = f"{each['value']}, but Max steps overrides it" if is_overridden else each["value"]
            cells.append(_own_cell(name, text, f"Back to {hint(each['otherwise'])}"))
        elif not is_overridden and (
            name in _ALWAYS_SHOWN or decided.get(name) or each["source"] == "preset" or not each["is_default"]
        ):
            value = decided.get(name) if each["value"] is None else each["value"]
            cells.append(
                f"<div>{_labelled(name, value_in_words(value))}<small>{_SOURCES[each['source']]}</small></div>"
            )
    has_own = any(each["source"] == "given" and name not in OF_THE_FILES for name, each in settings.items())
    reset = button("reset", "", "Back to the goal's settings") if has_own else ""
    return panel(
        f"<div class='lowmem-ends'><b>What will be used</b>{reset}</div>",
        f"<div class='lowmem-figures lowmem-used'>{''.join(cells)}</div>",
    )


def _own_cell(name: str, value: str, way_back: str) -> str:
    undo = button("reset", name, "↺", f"{label_of(name)}: {way_back}")
    return f"<div class='lowmem-own'>{_labelled(name, value)}<small>yours {undo}</small></div>"


def _labelled(name: str, value: str) -> str:
    half = _LONGEST_VALUE // 2
    text = value if len(value) <= _LONGEST_VALUE else f"{value[:half]}…{value[-half:]}"
    return f"<small>{label_of(name)}</small><b title='{escape(value)}'>{escape(text)}</b>"


def own_data(sources: Sequence[str]) -> str:
    def buttons(source: str) -> str:
        name = PurePath(Source.parse(source).name).name
        settings = button("edit-data", source, "Settings", f"Settings for {name}")
        return (
            f"<span class='lowmem-buttons'>{settings}{button('remove-data', source, 'Remove', f'Remove {name}')}</span>"
        )

    return _data_list({source: buttons(source) for source in sources})


def sample_data(path: str) -> str:
    return _data_list({path: ""}) + quiet("This sample teaches a sea captain's voice. Your own data takes its place.")


def earlier_data(sources: Sequence[str]) -> str:
    if not sources:
        return quiet("Add the data to train the adapter further on.")
    keep = button("keep-data", "", "Keep it, and add more")
    about = quiet("This is the earlier run's data. Data that you add takes its place.")
    return f"{_data_list(dict.fromkeys(sources, ''))}<div class='lowmem-ends'>{about}{keep}</div>"


def _data_list(buttons: Mapping[str, str]) -> str:
    """Draw each source by its own name. A name on the Hub, or one that two sources share, is given in full."""
    sources = [Source.parse(each) for each in buttons]
    names, rows = [PurePath(name).name for name in {each.name for each in sources}], []
    for (path, settings), action in zip(sources, buttons.values(), strict=True):
        name = PurePath(path).name
        title = name if PurePath(path).is_absolute() and names.count(name) == 1 else path
        own = quiet(" · ".join(f"{label_of(key)}: {value}" for key, value in settings.items()))
        rows.append(f"<li><div><b title='{escape(path)}'>{escape(title)}</b>{own}</div>{action}</li>")
    return f"<ul class='lowmem-data'>{''.join(rows)}</ul>"
