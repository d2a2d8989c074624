"""Exports that go on while their caller does other things, such as serving a page that may be reloaded."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypedDict

from lowmem_ui import folders
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports.contents import RECORD, is_export
from lowmem_ui.exports.draft import Draft
from lowmem_ui.exports.pipeline import Exported, OnProgress, Phase, read_export


class ExportStatus(TypedDict):
    folder: str
    state: Literal["running", "finished", "failed", "cancelled"]
    phase: Phase | None
    result: Exported | None
    error: str | None


class _Cancelled(Exception):
    pass


_started: dict[Path, ExportStatus] = {}
_cancelled: set[Path] = set()
_lock = threading.Lock()


def start(draft: Draft, work: Callable[[OnProgress], Exported]) -> None:
    target = draft.target
    status: ExportStatus = {"folder": str(target), "state": "running", "phase": None, "result": None, "error": None}
    with _lock:
        if target in _started and _started[target]["state"] == "running":
            raise InputError(f"{target.name} is already being exported. Wait for it, or cancel it.")
        _started.pop(target, None)
        _started[target] = status
        _cancelled.discard(target)

    def on_progress(phase: Phase) -> None:
        status["phase"] = phase
        if target in _cancelled:
            raise _Cancelled

    def published() -> Exported | None:
        """An export is whole before it is uploaded or handed to Ollama."""
        return read_export(target) if is_export(target) else None

    def run() -> None:
        try:
            status.update({"result": work(on_progress), "state": "finished"})
        except _Cancelled:
            draft.discard()
            status.update({"result": published(), "state": "cancelled"})
        except Exception as error:
            status.update({"result": published(), "error": str(error), "state": "failed"})
            if not isinstance(error, InputError | JobError | OSError):
                raise

    threading.Thread(target=run, daemon=True).start()


def cancel(target: Path) -> None:
    _cancelled.add(target)


def statuses() -> list[ExportStatus]:
    """Those started by this process, then the rest of the exports folder. Newest first."""
    with _lock:
        own = {path: each.copy() for path, each in _started.items() if each["state"] != "finished" or path.exists()}
    records = sorted(folders.exports().glob(f"[!.]*/{RECORD}"), key=lambda path: -path.stat().st_mtime)
    stored: list[ExportStatus] = [
        {"folder": str(folder), "state": "finished", "phase": None, "result": read_export(folder), "error": None}
        for folder in (record.parent for record in records)
        if folder not in own and is_export(folder)
    ]
    return [*reversed(own.values()), *stored]
