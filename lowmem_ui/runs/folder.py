"""A run's folder: what lies in it, and how it is made, found and asked to do things."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lowmem_ui import folders, system
from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.settings import Budget, Recipe
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.formats import FORMAT, NewerFormat, read_stored

EVENTS = "events.jsonl"
MILESTONES = "milestones"


class RunRecord(BaseModel):
    """run.json. Only the place of its model ever changes."""

    format: int = FORMAT
    created: float
    base: Base
    recipe: Recipe
    data_name: str
    data: list[str]  # Where it was read from, for a later run that trains on it again.
    eval_data: list[str]
    data_hash: str
    start_from: str | None  # The adapter that it began with, of which its data folder has a copy.
    total_steps: int
    may_pack: bool  # The self-check's verdict.
    shared_prefix: int  # The tokens with which every row begins.
    versions: dict[str, str]

    def with_base(self, base: Base | None) -> "RunRecord":
        """For a model that has moved to `base`. With None, it must be where it was."""
        if base and base.revision != self.base.revision:
            raise InputError(f"{base.name} has other weights than {self.base.name}, which the run trains on.")
        if not base and self.base.is_local:
            self.base.tensors()  # Refuses a model that is not here, while it can still be named.
        return self.model_copy(update={"base": base or self.base})


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def milestones(self) -> Path:
        return self.path / MILESTONES

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def events(self) -> Path:
        return self.path / EVENTS

    @property
    def log(self) -> Path:
        return self.path / "worker.log"

    @property
    def supervisor_lock(self) -> Path:
        return self.path / "supervisor.lock"

    @property
    def worker_lock(self) -> Path:
        """A lock of its own, since a worker goes on when its supervisor is killed."""
        return self.path / "worker.lock"

    @property
    def stop_request(self) -> Path:
        return self.path / "stop"

    @property
    def force_request(self) -> Path:
        """Beside a stop request: stop even if the last steps cannot be saved."""
        return self.path / "stop-unsaved"

    @property
    def pause_request(self) -> Path:
        return self.path / "pause"

    @property
    def keep_request(self) -> Path:
        return self.path / "keep"

    def clear_requests(self) -> None:
        for request in (self.stop_request, self.force_request, self.pause_request, self.keep_request):
            system.remove_file(request)

    def events_so_far(self) -> Path:
        """A backup has no log of its own, but a copy in each of its checkpoints."""
        if not self.events.exists():
            for folder in [self.adapter, *reversed(checkpoints.listed(self.checkpoints))]:
                if (folder / EVENTS).exists() and checkpoints.is_whole(folder, thorough=False):
                    return folder / EVENTS
        return self.events

    def adopt_events(self) -> None:
        if (source := self.events_so_far()) != self.events:
            shutil.copyfile(source, self.events)

    @cached_property
    def record(self) -> RunRecord:
        return read_stored(RunRecord, self.path / "run.json", "The run's checkpoints can still be exported.")

    def write_record(self, record: RunRecord) -> None:
        system.write_file(self.path / "run.json", record.model_dump_json(indent=2).encode())

    def read_budget(self, otherwise: Budget | None = None) -> Budget:
        """A budget is only ever a wish, so one that cannot be read must not stop a run."""
        try:
            return Budget.model_validate_json((self.path / "budget.json").read_bytes())
        except (OSError, ValidationError):
            return otherwise or Budget()

    def write_budget(self, budget: Budget) -> None:
        system.write_file(self.path / "budget.json", budget.model_dump_json(indent=2).encode())

    def is_live(self) -> bool:
        return system.is_locked(self.supervisor_lock) or system.is_locked(self.worker_lock)

    def remember(self) -> None:
        """Have a run that lies outside the runs folder listed with the others."""
        if self.path.parent != folders.runs() and not self.path.is_relative_to(folders.trials()):
            with contextlib.suppress(OSError):
                _elsewhere().mkdir(parents=True, exist_ok=True)
                location = os.fsencode(self.path)
                system.write_file(_elsewhere() / hashlib.sha256(location).hexdigest()[:16], location)


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def all_runs() -> list[RunFolder]:
    """Newest first."""
    remembered = (Path(os.fsdecode(note.read_bytes())) for note in _elsewhere().glob("[!.]*"))
    found: dict[Path, tuple[float, Path]] = {}
    for path in [*folders.runs().glob("[!.]*"), *remembered]:
        with contextlib.suppress(OSError):  # Deleted, or on a drive that is away.
            found.setdefault(path.resolve(), ((path / "run.json").stat().st_mtime, path))
    return [RunFolder(path) for _, path in sorted(found.values(), reverse=True)]


def find_run(run: folders.PathLike) -> RunFolder:
    """One of a newer format is refused, so that nothing writes into it. A damaged one can still be exported."""
    found = _by_folder_or_name(run)
    try:
        _ = found.record
    except NewerFormat:
        raise
    except InputError:
        pass
    return found


def _by_folder_or_name(run: folders.PathLike) -> RunFolder:
    path = folders.typed_path(run)
    if is_run(path):
        return RunFolder(path)
    known = all_runs()
    named = [each for each in known if each.path.name == os.fspath(run)]
    if len(named) > 1:
        raise InputError(
            f"Several runs are called {run}. Give its folder: {', '.join(str(each.path) for each in named)}."
        )
    if not named:
        recent = f" The latest runs are {', '.join(each.path.name for each in known[:5])}." if known else ""
        raise InputError(f"{run} is neither a run's folder nor its name. Check the spelling.{recent}")
    return named[0]


def unused_path(model: str, data: str) -> Path:
    parts = (Path(model.strip("\"' ")).name, Path(data.strip("\"' ")).stem)
    stem = "-".join(re.sub(r"[^\w.]+", "-", part)[:32].strip("-.") or "run" for part in parts)
    return folders.unused(folders.runs(), stem)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[RunFolder]:
    """Fill a draft that becomes the run at `path`. A refusal on the way leaves nothing behind."""
    in_use = InputError(
        f"The run {path.name} already exists, at {path}. Continue it with `lowmem resume`, or choose another name."
    )
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise in_use if is_run(path) else InputError(f"{path} already exists and is not empty. Choose a new folder.")
    with system.drafting(path) as draft:
        yield RunFolder(draft)
        try:
            system.publish(draft, path)
        except OSError:
            if is_run(path):
                raise in_use from None
            raise


def _elsewhere() -> Path:
    return folders.home() / "elsewhere"
