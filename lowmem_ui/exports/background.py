"""Exports that work in the background as runs, and so go on when the page that started them is closed."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypedDict

import filelock
from pydantic import BaseModel

from lowmem_ui import folders, remembered, system
from lowmem_ui.errors import InputError
from lowmem_ui.exports import cancelling
from lowmem_ui.exports.contents import RECORD, is_export
from lowmem_ui.exports.delivery import Delivery
from lowmem_ui.exports.pipeline import ELSEWHERE, Exported, Phase, phase_of, read_export
from lowmem_ui.exports.staging import ExportStaging
from lowmem_ui.runs import other_runs
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.history import history_of

TOKEN_VARIABLE = "LOWMEM_UPLOAD_TOKEN"

_INTERRUPTED = "The export was interrupted. Start the same one again, and it goes on from what it had written."


class StoredExport(BaseModel):
    """The arguments of `api.export`, apart from the token."""

    source: str | None  # With None, the export exists already and is only delivered.
    out: str | None
    options: dict[str, Any]
    staging: ExportStaging
    delivery: Delivery = Delivery()

    @classmethod
    def of(cls, run: RunFolder) -> "StoredExport":
        return cls.model_validate(other_runs.request_of(run))


class ExportStatus(TypedDict):
    folder: str
    state: Literal["running", "finished", "failed", "cancelled"]
    is_cancelling: bool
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
    if not (run := _live_run(target)):
        raise InputError(f"It is too late to cancel: {target.name} has already ended.")
    cancelling.cancel(run)


def in_progress() -> list[StoredExport]:
    return [StoredExport.of(run) for run in _latest_runs().values() if run.is_live()]


def forget(target: Path) -> int:
    """Delete the ended runs that exported to `target` and what they left half written. Return the bytes freed."""
    if _live_run(target):
        raise InputError(f"{target.name} is still being exported. Wait for it, or cancel it.")
    freed = 0
    while run := _latest_runs().get(target):
        staging = StoredExport.of(run).staging
        if not system.is_locked(staging.folder / "owner.lock"):  # `api.export` may have taken it up since.
            freed += staging.written_bytes()
            staging.discard()
        system.remove_folder(run.path)
    return freed


def statuses() -> list[ExportStatus]:
    """Return the status of recent background exports, then of all the others, each newest first."""
    started = {target: _status(target, run) for target, run in _latest_runs().items()}
    stored = {}
    for folder in {*folders.exports().glob("[!.]*"), *remembered.places(ELSEWHERE)} - started.keys():
        with suppress(InputError, OSError):  # It is no export, or is gone, or its drive is away.
            status = ExportStatus(
                folder=str(folder),
                state="finished",
                is_cancelling=False,
                phase=None,
                result=read_export(folder),
                error=None,
            )
            stored[-(folder / RECORD).stat().st_mtime, folder] = status
    recent = [each for each in started.values() if each["state"] != "finished" or each["result"]]
    return recent + [stored[age] for age in sorted(stored)]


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
        status = ExportStatus(
            folder=str(target), state="running", is_cancelling=False, phase=phase, result=None, error=None
        )
        if is_live:
            return {**status, "is_cancelling": run.stop_request.exists()}
        if newer := written_since(target, run.events.stat().st_mtime):  # `api.export` has written it anew.
            return {**status, "state": "finished", "result": newer}
        if is_export(target):  # It also exists after a failed or cancelled upload.
            status["result"] = history.result or read_export(target)
        if history.state in ("finished", "stopped"):
            return {**status, "state": "finished" if history.state == "finished" else "cancelled"}
        return {**status, "state": "failed", "error": history.activity if history.state == "failed" else _INTERRUPTED}
