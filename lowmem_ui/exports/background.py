"""Exports that work in the background as runs, and so go on when the page that started them is closed."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypedDict

import filelock
from pydantic import BaseModel

from lowmem_ui import folders
from lowmem_ui.errors import InputError
from lowmem_ui.exports.contents import RECORD, is_export
from lowmem_ui.exports.pipeline import Exported, Phase, phase_of, read_export
from lowmem_ui.exports.staging import ExportStaging
from lowmem_ui.runs import other_runs
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.history import history_of

TOKEN_VARIABLE = "LOWMEM_UPLOAD_TOKEN"

_INTERRUPTED = "The export was interrupted. Start the same one again, and it goes on from what it had written."


class StoredExport(BaseModel):
    """The arguments of `api.export`, apart from the token."""

    source: str
    out: str | None
    options: dict[str, Any]
    staging: ExportStaging

    @classmethod
    def of(cls, run: RunFolder) -> "StoredExport":
        return cls.model_validate(other_runs.request_of(run))


class ExportStatus(TypedDict):
    folder: str
    state: Literal["running", "finished", "failed", "cancelled"]
    phase: Phase | None
    result: Exported | None
    error: str | None


def start(export: StoredExport, token: str | None) -> None:
    folders.other_runs().mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folders.other_runs() / "starting.lock"):  # Two pages may start the same export at once.
        if _live_run(export.staging.target):
            raise InputError(f"{export.staging.target.name} is already being exported. Wait for it, or cancel it.")
        other_runs.start("export", export, secrets={TOKEN_VARIABLE: token} if token else None)


def written_since(target: Path, moment: float) -> Exported | None:
    """Return the export in `target` if it was finished after `moment`."""
    return read_export(target) if is_export(target) and (target / RECORD).stat().st_mtime > moment else None


def cancel(target: Path) -> None:
    if run := _live_run(target):
        run.stop_request.touch()


def statuses() -> list[ExportStatus]:
    """Return the status of recent background exports, then of the others in the exports folder, each newest first."""
    started = {target: _status(target, run) for target, run in _latest_runs().items()}
    records = sorted(folders.exports().glob(f"[!.]*/{RECORD}"), key=lambda path: -path.stat().st_mtime)
    stored: list[ExportStatus] = [
        {"folder": str(folder), "state": "finished", "phase": None, "result": read_export(folder), "error": None}
        for folder in (record.parent for record in records)
        if folder not in started and is_export(folder)
    ]
    return [each for each in started.values() if each["state"] != "finished" or each["result"]] + stored


def _latest_runs() -> dict[Path, RunFolder]:
    runs: dict[Path, RunFolder] = {}
    for run in other_runs.recent("export"):
        with suppress(ValueError, OSError):
            runs.setdefault(StoredExport.of(run).staging.target, run)
    return runs


def _live_run(target: Path) -> RunFolder | None:
    run = _latest_runs().get(target)
    return run if run and run.is_live() else None


def _status(target: Path, run: RunFolder) -> ExportStatus:
    is_live = run.is_live()  # Check this before reading events, so that an ended run's last event is not missed.
    with history_of(run) as history:
        phase = phase_of(history.progress) if history.progress else None
        status = ExportStatus(folder=str(target), state="running", phase=phase, result=None, error=None)
        if is_live:
            return status
        if newer := written_since(target, run.events.stat().st_mtime):  # `api.export` has written it anew.
            return {**status, "state": "finished", "result": newer}
        if is_export(target):  # It also exists after a failed or cancelled upload.
            status["result"] = history.result or read_export(target)
        if history.state in ("finished", "stopped"):
            return {**status, "state": "finished" if history.state == "finished" else "cancelled"}
        return {**status, "state": "failed", "error": history.activity if history.state == "failed" else _INTERRUPTED}
