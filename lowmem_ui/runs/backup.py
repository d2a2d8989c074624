"""Copies a run to a backup folder by the clock, in a process of its own, so that no drive can hold training up.

The backup is itself a run's folder. It suits a cloud drive: every file is written once and never renamed, each
manifest comes last, and a copy counts only once it has been read back.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import TypedDict

from lowmem_ui import system
from lowmem_ui.data.tokens import data_hash
from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base
from lowmem_ui.runs import checkpoints, milestones
from lowmem_ui.runs.events import EventLog
from lowmem_ui.runs.folder import EVENTS, RunFolder, creating, is_run

_NUM_KEPT = 2
_POLL_SECONDS, _RETRY_SECONDS = 0.5, 15
_LAST_TRIES = 8
_FIRST_COPY = "first-copy-unfinished"  # Until there is a run.json, this tells our data folder from a user's.


class Backup(TypedDict):
    """backup.json, in the run's own folder."""

    folder: str
    every_seconds: float
    step: int | None  # Of the last good copy.
    time: float | None
    has_result: bool
    problem: str | None


def read_backup(run: RunFolder) -> Backup | None:
    try:
        backup: Backup = json.loads((run.path / "backup.json").read_bytes())
    except (OSError, ValueError):
        return None
    return backup


def require_apart(run: Path, folder: Path) -> None:
    """Or copying would overwrite the run, and deleting the one would take the other with it."""
    if run.resolve().is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(run.resolve()):
        raise InputError(f"The backup {folder} must lie apart from the run's own folder, {run}. Choose another.")


def set_up(run: RunFolder, folder: Path, every_seconds: float) -> None:
    """Refuses a folder that holds anything but this run."""
    require_apart(run.path, folder)
    if is_run(folder) and RunFolder(folder).record.created != run.record.created:
        raise InputError(f"{folder} holds a run already. Go on with that one by `lowmem restore`, or choose another.")
    if not is_run(folder) and any(folder.glob("*")) and not (folder / _FIRST_COPY).exists():
        raise InputError(f"The backup folder {folder} is not empty. Choose a new one, for this run alone.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The backup folder {folder} cannot be made ({error.strerror}). Is its drive there?") from None
    newest = checkpoints.newest_whole(RunFolder(folder).checkpoints)
    step, when = (checkpoints.step_of(newest), newest.stat().st_mtime) if newest else (None, None)
    _write(
        run,
        Backup(folder=str(folder), every_seconds=every_seconds, step=step, time=when, has_result=False, problem=None),
    )


def start(run: RunFolder) -> None:
    if read_backup(run) and not is_copying(run):
        command = [*system.python_command("lowmem_ui.runs.backup"), str(run.path)]
        process = system.start_process(command, errors_to=subprocess.DEVNULL, detach=True)
        assert process.stdin and process.stdout
        with process.stdin, process.stdout:
            process.stdout.readline()
        system.reap_later(process)


def is_copying(run: RunFolder) -> bool:
    return system.is_locked(run.path / "backup.lock")


def restore(source: RunFolder, target: Path, base: Base | None) -> RunFolder:
    """A new run's folder from what verifies in a backup. `base` is its model, if that lies elsewhere here."""
    require_apart(target, source.path)
    record = source.record.with_base(base)
    if not _has_data(source):
        raise InputError(f"The data in the backup {source.path} is incomplete, so the run cannot go on. Start it anew.")
    with creating(target) as draft:
        shutil.copytree(source.data, draft.data)
        saved = [checkpoints.newest_whole(source.checkpoints), *filter(checkpoints.is_whole, [source.adapter])]
        for folder in filter(None, saved):
            _copy_checkpoint(folder, draft.path / folder.relative_to(source.path), None)
        _copy_milestones(source, draft)
        draft.write_record(record)
        draft.adopt_events()
        with contextlib.closing(EventLog(draft.events)) as log:
            log.report("note", text="The run was restored from its backup.")
            if (last := checkpoints.listed(source.checkpoints)[-1:]) and last != saved[:1]:
                log.report("note", text=f"The backup's {last[0].name} is incomplete, so an earlier state was restored.")
    return RunFolder(target)


def keep_copying(run: RunFolder) -> None:
    tried_at, last_tries = 0.0, 0
    while (backup := read_backup(run)) and last_tries < _LAST_TRIES:
        is_last = not run.is_live()
        pause = _RETRY_SECONDS if backup["problem"] else 0 if backup["step"] is None else backup["every_seconds"]
        if is_last or time.monotonic() - tried_at >= pause or not tried_at:
            before = backup.copy()
            try:
                _copy(run, backup)
                backup["problem"] = None
            except (OSError, ValueError) as error:  # The second is a damaged manifest.
                backup["problem"] = getattr(error, "strerror", None) or str(error)
            if backup != before or backup["problem"]:
                tried_at = time.monotonic()
                with contextlib.suppress(OSError):
                    _write(run, backup)
            if is_last and not backup["problem"] and not run.is_live():
                return
            last_tries += is_last
            time.sleep(_RETRY_SECONDS * (is_last and last_tries < _LAST_TRIES))
        time.sleep(_POLL_SECONDS)


def _copy(run: RunFolder, backup: Backup) -> None:
    copy = RunFolder(Path(backup["folder"]))
    if not _has_record(copy):
        copy.path.mkdir(exist_ok=True)  # Without its parents: a drive that is away must not be made anew on this one.
        (copy.path / _FIRST_COPY).touch()
        copy.data.mkdir(exist_ok=True)
        for path in run.data.iterdir():
            _copy_file(path, copy.data / path.name)
        if data_hash(copy.data) != run.record.data_hash:
            raise OSError("the copy of the data did not read back as it was written")
        _copy_file(run.path / "run.json", copy.path / "run.json")
        system.remove_file(copy.path / _FIRST_COPY)
        backup.update({"step": None, "time": None, "has_result": False})
    if not _has_record(copy) or RunFolder(copy.path).record.created != run.record.created:
        raise OSError("its run.json is damaged, or is another run's")
    newest = next(reversed(checkpoints.listed(run.checkpoints)), None)
    if newest and checkpoints.step_of(newest) != backup["step"]:
        further = [path for path in checkpoints.listed(copy.checkpoints) if path.name > newest.name]
        if any(map(checkpoints.is_whole, further)):
            raise OSError(
                f"it has {further[-1].name}, which is further than this run; `lowmem restore` goes on from it"
            )
        _copy_checkpoint(newest, copy.checkpoints / newest.name, run.events)
        backup.update({"step": checkpoints.step_of(newest), "time": time.time()})
        older = [path for path in checkpoints.listed(copy.checkpoints) if path.name != newest.name]
        good = [path for path in older if path.name < newest.name and checkpoints.is_whole(path, thorough=False)]
        for path in set(older) - set(good[1 - _NUM_KEPT :]):
            _remove(path)
    _copy_milestones(run, copy)
    if checkpoints.is_whole(run.adapter, thorough=False) and not backup["has_result"]:
        _copy_checkpoint(run.adapter, copy.adapter, run.events)
        backup.update({"has_result": True, "time": time.time()})


def _copy_milestones(source: RunFolder, target: RunFolder) -> None:
    for path in milestones.whole(source.milestones):
        copy = target.milestones / path.name
        if milestones.mark_of(path).exists() and not milestones.mark_of(copy).exists():
            milestones.mark(copy)
        if not checkpoints.is_whole(copy, thorough=False) and checkpoints.is_whole(path):
            _copy_checkpoint(path, copy, None)
            milestones.prune(target.milestones, _remove)


def _copy_checkpoint(source: Path, target: Path, events: Path | None) -> None:
    """The events go with each copy, since one file that is rewritten again and again may never reach the cloud."""
    manifest = json.loads((source / checkpoints.MANIFEST).read_bytes())
    target.parent.mkdir(exist_ok=True)
    _remove(target)
    target.mkdir()
    try:
        with contextlib.ExitStack() as stack:  # All are opened first, since the run may prune them during a slow copy.
            names = (name for name in manifest if not (events and name == EVENTS))
            for name, file in {name: stack.enter_context((source / name).open("rb")) for name in names}.items():
                checkpoints.write_pieces(target / name, iter(partial(file.read, 2**20), b""))
        if events:
            manifest[EVENTS] = checkpoints.write_pieces(target / EVENTS, system.read_chunks(events))
        checkpoints.write_pieces(target / checkpoints.MANIFEST, [json.dumps(manifest, indent=2).encode()])
        if not checkpoints.is_whole(target):
            raise OSError(f"the copy of {source.name} did not read back as it was written")
    except OSError:
        with contextlib.suppress(OSError):
            _remove(target)
        raise


def _copy_file(source: Path, target: Path) -> None:
    checkpoints.write_pieces(target, system.read_chunks(source))


def _remove(folder: Path) -> None:
    for path in folder.glob("*"):  # Google Drive keeps deleted files in its trash, where they use up the quota.
        os.truncate(path, 0)
    system.remove_folder(folder)


def _has_record(run: RunFolder) -> bool:
    try:
        return bool(RunFolder(run.path).record)
    except (InputError, FileNotFoundError):
        return False


def _has_data(run: RunFolder) -> bool:
    try:
        return data_hash(run.data) == run.record.data_hash
    except OSError:
        return False


def _write(run: RunFolder, backup: Backup) -> None:
    system.write_file(run.path / "backup.json", json.dumps(backup, indent=2).encode())


def main(run: RunFolder) -> None:
    lock = system.take_lock(run.path / "backup.lock")
    print("started", flush=True)
    if lock:
        keep_copying(run)


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])))
