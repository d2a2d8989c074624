"""Which run copies into a backup folder. Restoring or copying a run makes a twin of it, and only one twin may.

The folder holds its owner's claim, and so does the owner's backup.json. A run on a machine that cannot be seen is taken
to be lost, so a restore takes the folder over. If that run is alive after all, it finds the new claim and gives way.
"""

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any, TypedDict

from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.folder import BACKUP, OWNER, RunFolder, all_runs, is_run


class Claim(TypedDict):
    token: str
    run: str  # The owner's folder.


class Taken(Exception):
    """The folder is another run's. The message follows "It is not used, because"."""


def take(run: RunFolder, folder: Path) -> Claim:
    """Claim a folder, unless a run on this machine is using it."""
    copy, claim = RunFolder(folder), claim_on(folder)
    has_own_log = is_run(folder) and copy.events.exists()  # A mere backup has none.
    if copy.is_live() or has_own_log or (claim and claim["run"] == _place(copy)):
        raise Taken("it is a run of its own")
    if rival := _user_of(folder, claim, beside=run):
        raise Taken(f"the run {rival} is backed up there")
    return _write(folder, {"token": uuid.uuid4().hex, "run": _place(run)})


def claim_on(folder: Path) -> Claim | None:
    claim: Claim | None = _read(folder / OWNER)
    return claim


def confirm(run: RunFolder, folder: Path, own: Claim | None) -> Claim:
    """Before each copy. Returns the run's claim, which follows it when it has moved."""
    claim = claim_on(folder)
    if claim is None:
        return _write(folder, {"token": own["token"] if own else uuid.uuid4().hex, "run": _place(run)})
    if own is None or claim["token"] != own["token"] or claim["run"] not in (own["run"], _place(run)):
        raise Taken(f"the run {claim['run']} has taken it over")
    if claim["run"] == _place(run):
        return claim
    if _claims(Path(claim["run"]), folder, claim):
        raise Taken(f"this run is a copy of {claim['run']}, which is backed up there")
    return _write(folder, {"token": own["token"], "run": _place(run)})


def take_for_itself(run: RunFolder) -> None:
    """A backup that is resumed or finished where it lies becomes a run, and must no longer be copied into."""
    if (claim := claim_on(run.path)) and claim["run"] != _place(run):
        _write(run.path, {"token": uuid.uuid4().hex, "run": _place(run)})


def _user_of(folder: Path, claim: Claim | None, beside: RunFolder) -> Path | None:
    places = [*([Path(claim["run"])] if claim else []), *(run.path for run in all_runs())]
    return next(
        (each for each in places if _place(RunFolder(each)) != _place(beside) and _claims(each, folder, claim)), None
    )


def _claims(run: Path, folder: Path, claim: Claim | None) -> bool:
    """Runs of format 1 have no claim, nor have their backups."""
    backup = _read(run / BACKUP)
    if not backup or backup.get("is_given_up") or Path(backup["folder"]).resolve() != folder.resolve():
        return False
    return bool((backup.get("claim") or {}).get("token") == (claim and claim["token"]))


def _place(run: RunFolder) -> str:
    return str(run.path.resolve())


def _read(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write(folder: Path, claim: Claim) -> Claim:
    checkpoints.write_pieces(folder / OWNER, [json.dumps(claim).encode()])  # In place, as a cloud drive prefers.
    return claim
