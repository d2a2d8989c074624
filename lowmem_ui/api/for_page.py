"""The API that the page is given: the public API, plus private calls that also take and return plain data."""

import os
import shlex
import shutil
import subprocess
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lowmem_ui import folders, system
from lowmem_ui.api import *
from lowmem_ui.api.checkup import check_machine
from lowmem_ui.api.choosing import parse_settings
from lowmem_ui.api.exporting import add_to_ollama, archive, cancel_export, export_plan, exports, start_export
from lowmem_ui.api.page_protocol import ListedModel, SettingField
from lowmem_ui.api.previewing import columns, speakers
from lowmem_ui.api.trials import trial
from lowmem_ui.errors import InputError
from lowmem_ui.exports import background
from lowmem_ui.exports.destinations import PROGRAMS
from lowmem_ui.exports.ollama import is_installed as has_ollama
from lowmem_ui.models import downloads
from lowmem_ui.models.hub import log_in
from lowmem_ui.models.outages import current_wait as hub_wait
from lowmem_ui.plan import catalogue
from lowmem_ui.plan.forecast import this_machine
from lowmem_ui.remembered import read as remembered
from lowmem_ui.remembered import write as remember
from lowmem_ui.runs import storage
from lowmem_ui.runs.folder import find_run
from lowmem_ui.runs.status import Overview, RunSummary, all_statuses, read_brief_status, read_overview
from lowmem_ui.runs.storage import caches
from lowmem_ui.settings import presets as preset_files
from lowmem_ui.settings.presets import load as preset
from lowmem_ui.settings.schema import Budget, Export, Recipe

_LOG_BYTES = 6000


def fields() -> dict[str, SettingField]:
    """Each setting's help, default and choices, to build a form from."""
    kinds: tuple[type[BaseModel], ...] = (Recipe, Budget, Export)
    return {
        name: {
            "group": kind.__name__,
            "help": field.description,
            "default": field.default,
            "choices": _choices(field.annotation),
        }
        for kind in kinds
        for name, field in kind.model_fields.items()
    }


def _choices(annotation: Any) -> list[str]:
    parts = typing.get_args(annotation)
    return (
        list(parts)
        if typing.get_origin(annotation) is typing.Literal
        else [c for part in parts for c in _choices(part)]
    )


def goals() -> dict[str, str]:
    """Return each preset's description by name."""
    return {name: preset_files.description(path) for name, path in preset_files.paths().items()}


def models() -> list[ListedModel]:
    """Return the models in our catalogue, then any others that are downloaded."""
    machine, downloaded = this_machine(Budget()), downloads.models()
    listed = {
        entry.name: ListedModel(
            name=entry.name,
            download_bytes=0 if entry.name in downloaded else entry.download_bytes,
            notes=[catalogue.fit_in_words(entry, machine), entry.note],
        )
        for entry in catalogue.ENTRIES
    }
    others = (ListedModel(name=name, download_bytes=0, notes=[]) for name in downloaded if name not in listed)
    return [*listed.values(), *others]


def download_folder(folder: str | None = None) -> str:
    """Return the folder for model downloads, after setting it to `folder` if given. Empty means the Hub's cache."""
    if folder is not None:
        downloads.choose_folder(folders.typed_path(folder) if folder.strip() else None)
    return downloads.chosen_folder()


def command_line(model: str, data: list[str], settings: dict[str, Any]) -> str:
    """Return the `lowmem train` command for these settings, quoted for this system's shell."""
    words = [*_program(), "train"]
    for name, value in {"model": model, "data": data, **settings}.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", str(each)]
    return subprocess.list2cmdline(words) if system.IS_WINDOWS else shlex.join(words)


def _program() -> list[str]:
    """Return the command that runs lowmem. `python app.py` installs it into an environment that is not on PATH."""
    if shutil.which("lowmem"):
        return ["lowmem"]
    beside = shutil.which("lowmem", path=Path(sys.executable).parent)
    return [beside] if beside else [sys.executable, "-m", "lowmem_ui"]


def run_path(name: str) -> str:
    return str(folders.runs() / folders.checked_name(name))


def keep_uploads(paths: Sequence[str]) -> list[str]:
    return list(map(str, storage.keep_uploads(map(Path, paths))))


def summaries() -> list[RunSummary]:
    """Return a summary of each run, newest first."""
    return run_list()[0]


def run_list() -> tuple[list[RunSummary], list[str]]:
    """Return the runs' summaries, and an error message for each run that cannot be read."""
    statuses, problems = all_statuses()
    brief = [{name: each.get(name) for name in RunSummary.__annotations__} for each in statuses]
    return typing.cast("list[RunSummary]", brief), problems


def continuation_settings(run: str, goal: str) -> tuple[str, list[str], dict[str, Any]]:
    """Return the model, data and settings that fill the page's form to train a run further, with the preset `goal`."""
    folder = find_run(run)
    status, record, shown = read_brief_status(folder), folder.record, parse_settings(goal, {})[0]
    recipe = record.recipe.model_dump()
    settings = {name: str(value) for name, value in recipe.items() if value not in (getattr(shown, name, None), None)}
    start = str(status["best_adapter"]) if status["advice"] else run
    return (
        record.base.name,
        record.data,
        {**settings, "eval_data": record.eval_data, "preset": goal, "start_from": start},
    )


def overview(run: str) -> Overview:
    return read_overview(find_run(run))


def log(run: str) -> str:
    """Return the end of the run's worker.log."""
    path = find_run(run).log
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        return file.read().decode(errors="replace")


def size_of_run(run: str) -> int:
    return storage.size_of(find_run(run).path)


def clear_cache(folder: str) -> int:
    if any(export["state"] == "running" for export in background.statuses()):
        raise InputError("An export may be using it. Wait until that has ended, or cancel it.")
    return storage.clear_cache(folder)


def programs() -> dict[str, str]:
    """Return the display name of each program that an export can be meant for."""
    return PROGRAMS
