"""Decides which run may copy into a backup folder, since restoring or copying a run creates a duplicate of it.

The owner's claim is stored both in the backup folder and in the owner's backup.json. A run on another machine is
assumed to be lost, so a restore takes the folder over. If that run is still alive, it sees the new claim and gives way.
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
    run: str  # The folder of the run that owns the backup.


class Taken(Exception):
    """The backup folder belongs to another run. The message completes the sentence "It is not used, because ..."."""


def take(run: RunFolder, folder: Path) -> Claim:
    """Claim a folder, unless a run on this machine is using it."""
    copy, claim = RunFolder(folder), claim_on(folder)
    has_own_log = is_run(folder) and copy.events.exists()  # A plain backup has no top-level event log.
    if copy.is_live() or has_own_log or (claim and claim["run"] == _place(copy)):
        raise Taken("it is a run of its own")
    if rival := _user_of(folder, claim, beside=run):
        raise Taken(f"the run {rival} is backed up there")
    return _write(folder, {"token": uuid.uuid4().hex, "run": _place(run)})


def claim_on(folder: Path) -> Claim | None:
    claim: Claim | None = _read(folder / OWNER)
    return claim


def confirm(run: RunFolder, folder: Path, own: Claim | None) -> Claim:
    """Check before a copy that the run still owns the folder, and return its claim, updated if the run has moved."""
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


def claim_own_folder(run: RunFolder) -> None:
    """Make a backup that is resumed or finished in place its own owner, so that no other run copies into it."""
    if (claim := claim_on(run.path)) and claim["run"] != _place(run):
        _write(run.path, {"token": uuid.uuid4().hex, "run": _place(run)})


def _user_of(folder: Path, claim: Claim | None, beside: RunFolder) -> Path | None:
    places = [*([Path(claim["run"])] if claim else []), *(run.path for run in all_runs())]
    return next(
        (each for each in places if _place(RunFolder(each)) != _place(beside) and _claims(each, folder, claim)), None
    )


def _claims(run: Path, folder: Path, claim: Claim | None) -> bool:
    """Whether `run` backs up to `folder` under this claim. In format 1, neither the run nor its backup has a claim."""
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
    # Written in place, since cloud drives handle that better than a rename.
    checkpoints.write_pieces(folder / OWNER, [json.dumps(claim).encode()])
    return claim
