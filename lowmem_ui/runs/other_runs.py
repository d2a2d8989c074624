"""Creates and finds runs other than training, such as exports. They have their own folder, and are kept for a while."""

import contextlib
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lowmem_ui import folders, system
from lowmem_ui.errors import InputError
from lowmem_ui.runs import supervisor
from lowmem_ui.runs.folder import RunFolder, RunHeader, creating
from lowmem_ui.runs.formats import read_stored
from lowmem_ui.runs.kinds import KINDS
from lowmem_ui.settings.schema import Budget


class _Record(RunHeader):
    request: dict[str, Any]


def start(
    kind: str,
    request: BaseModel,
    budget: Budget | None = None,
    secrets: dict[str, str] | None = None,
    files: Iterable[Path] = (),
) -> RunFolder:
    """Make a run, move `files` into its folder, and start it.

    `secrets` reach its worker as environment variables, and are never written down.
    """
    with creating(path := folders.other_runs() / f"{kind}-{uuid.uuid4().hex[:8]}") as draft:
        for file in files:
            system.rename(file, draft.path / file.name)
        draft.write_budget(budget or Budget())
        draft.write_record(_Record(kind=kind, created=time.time(), request=request.model_dump(mode="json")))
    supervisor.launch(RunFolder(path), secrets)
    return RunFolder(path)


def request_of(run: RunFolder) -> dict[str, Any]:
    return read_stored(_Record, run.path / "run.json", "Start it again.").request


def recent(kind: str) -> list[RunFolder]:
    """Return the runs of one kind, newest first, and delete those that ended too long ago."""
    created = {}
    for run in map(RunFolder, folders.other_runs().glob(f"{kind}-*")):
        with contextlib.suppress(InputError, OSError):  # It is just starting, or is damaged.
            if time.time() - run.events.stat().st_mtime < KINDS[kind].kept_days * 24 * 3600 or run.is_live():
                created[run] = run.header.created
            else:
                system.remove_folder(run.path)
    return sorted(created, key=created.__getitem__, reverse=True)
