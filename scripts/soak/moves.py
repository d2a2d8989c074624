"""The moves. Each may be refused, or fail with a message, and none may do harm."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import psutil

from lowmem_ui import api, folders
from lowmem_ui.api import exporting
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.folder import RunFolder
from scripts.soak import inside
from scripts.soak.checks import compare
from scripts.soak.world import SETTINGS, World, newest_save
from tests.support import faults

Move = Callable[[World, RunFolder, Random], object]
_MOST_RUNS, _MOST_USERS_FILES = 5, 300
_NAMES = ("a", "b", "c", "é d", "мама", "f", "g")  # Few, so that a name which has been freed is soon taken again.


class NotNow(Exception):
    """The move has nothing to act on, and does not count."""


def _only_if(condition: object) -> None:
    if not condition:
        raise NotNow


# What users do


def start(world: World, _: RunFolder, random: Random) -> None:
    _only_if(len(world.runs()) < _MOST_RUNS and not world.original_weights)
    backup = _on_the_drive(world, random) if world.drive.exists() and random.random() < 0.5 else None
    options: dict[str, Any] = {
        "quant": random.choice(list(world.references)),
        "backup": backup,
        "backup_minutes": 0.005,
    }
    api.train(world.model, world.data, _place(world, random), save_every=random.choice([3, 10]), **options, **SETTINGS)


def pause(_: World, run: RunFolder, __: Random) -> None:
    api.pause(run.path)


def resume(_: World, run: RunFolder, __: Random) -> None:
    api.resume(run.path)


def stop(_: World, run: RunFolder, random: Random) -> None:
    api.stop(run.path, force=random.random() < 0.2)


def finish(_: World, run: RunFolder, __: Random) -> None:
    reached = api.status(run.path)
    status = api.finish(run.path)
    assert reached["is_live"] or status["step"] >= reached["step"], "Finishing lost steps without asking."


def keep(world: World, run: RunFolder, _: Random) -> None:
    identity = world.identity(run)
    world.kept.add((identity, Path(api.keep(run.path)).name))


def limit(_: World, run: RunFolder, random: Random) -> None:
    api.limit(run.path, ram=random.choice(["100MB", "2GB", "auto", "auto", "auto"]), save_every=random.choice([2, 7]))


def rename(world: World, run: RunFolder, random: Random) -> None:
    _only_if(not (place := _place(world, random)).exists())
    run.path.rename(place)
    if random.random() < 0.5 and len(world.runs()) <= _MOST_RUNS and not world.original_weights:
        api.train(world.model, world.data, run.path, save_every=3, **SETTINGS)


def copy(world: World, run: RunFolder, random: Random) -> None:
    _only_if(not (place := _place(world, random)).exists() and len(world.runs()) < _MOST_RUNS)
    with contextlib.suppress(shutil.Error):  # A live run prunes while it is copied.
        shutil.copytree(run.path, place)


def delete(world: World, run: RunFolder, _: Random) -> None:
    identity = world.identity(run)
    if not run.is_live() and (adapter := newest_save(run)[1]):
        compare(world, adapter)
    api.delete(run.path)
    world.forget(identity)
    if run.path.exists():  # It holds the user's files, who moves it out of the way.
        run.path.rename(folders.unused(world.root, "leftover"))


def back_up(world: World, run: RunFolder, random: Random) -> None:
    _only_if(world.drive.exists())
    api.back_up(run.path, _on_the_drive(world, random), backup_minutes=0.005)


def restore(world: World, _: RunFolder, random: Random) -> None:
    _only_if(len(world.runs()) < _MOST_RUNS and world.drive.exists() and world.backups())
    api.resume(api.restore(random.choice(world.backups()).path, _place(world, random), backup_minutes=0.005))


def export(world: World, run: RunFolder, random: Random) -> None:
    out, options = world.root / "exports" / random.choice(_NAMES), {"to": random.choice(["adapter", "merged"])}
    begin: Callable[..., object] = api.export if random.random() < 0.5 else exporting.start_export
    begin(run.path, out, overwrite=True, check=random.random() < 0.3, **options)


def cancel(_: World, __: RunFolder, ___: Random) -> None:
    _only_if(running := [each for each in exporting.exports() if each["state"] == "running"])
    for each in running:
        exporting.cancel_export(each["folder"])


def add_a_file(world: World, run: RunFolder, random: Random) -> None:
    places = [run.path, run.data, run.adapter, *checkpoints.listed(run.checkpoints), *world.exports()[:1]]
    places += [path for backup in world.backups()[-1:] for path in checkpoints.listed(backup.checkpoints)]
    with contextlib.suppress(FileNotFoundError, FileExistsError):
        if len(world.users_files) < _MOST_USERS_FILES:
            file = (random.choice(places) / random.choice([".env", "notes.txt"])).open("x+b", buffering=0)
            file.write(content := random.randbytes(20))
            world.users_files.append((file, content))


def wait(_: World, __: RunFolder, random: Random) -> None:
    time.sleep(random.random() / 2)


# What machines do


def kill(world: World, _: RunFolder, random: Random) -> None:
    """One process, or with a power cut all of them."""
    _only_if(processes := world.server.children())
    for process in processes if random.random() < 0.15 else random.sample(processes, 1):
        with contextlib.suppress(psutil.Error):
            process.kill()


def strike_a_worker(world: World, _: RunFolder, random: Random) -> None:
    _only_if(workers := list(world.holders("worker.lock")))
    for process, _folder in workers:
        with contextlib.suppress(psutil.Error):
            process.send_signal(random.choice([inside.OUT_OF_MEMORY, inside.DIE_WHILE_SAVING]))


def fill_the_disk(world: World, _: RunFolder, random: Random) -> None:
    """For the writers of large files. A supervisor has a reserve for its few lines, which a limit cannot imitate."""
    _only_if(writers := list(world.holders("worker.lock", "backup.lock", "writer.lock")))
    for process, _folder in writers:
        with contextlib.suppress(psutil.Error):
            process.rlimit(psutil.RLIMIT_FSIZE, (random.randrange(20_000), psutil.RLIM_INFINITY))


def damage_a_checkpoint(world: World, run: RunFolder, random: Random) -> None:
    _only_if(newest := None if run.is_live() else checkpoints.newest_whole(run.checkpoints))
    name = random.choice([checkpoints.ADAPTER_WEIGHTS, checkpoints.OPTIMIZER, checkpoints.MANIFEST])
    faults.damage(newest, name, random.choice(["remove", "truncate", "flip"]))
    world.saved[world.identity(run)] = newest_save(run)[0]


def damage_the_cache(_: World, __: RunFolder, random: Random) -> None:
    path = random.choice(sorted(folders.cache().glob("quantised/*/*.safetensors")))
    os.truncate(path, 100) if random.random() < 0.3 else _zero_a_part(path, random)


def damage_the_model(world: World, _: RunFolder, random: Random) -> None:
    path = world.model / "model.safetensors"
    world.original_weights = world.original_weights or path.read_bytes()
    _zero_a_part(path, random)


def unplug_the_drive(world: World, _: RunFolder, __: Random) -> None:
    _only_if(world.drive.exists())
    world.drive.rename(world.unplugged)


def mend(world: World, *_: object) -> None:
    """The drive is plugged in again, the disk has room, and the model is put back."""
    if world.unplugged.exists():
        world.unplugged.rename(world.drive)
    for process in world.server.children():
        with contextlib.suppress(psutil.Error):
            process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    if world.original_weights:
        with (world.model / "model.safetensors").open("r+b") as file:
            file.write(world.original_weights)
        world.original_weights = None


def _zero_a_part(path: Path, random: Random) -> None:
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(random.randrange(size // 2, size))
        file.write(bytes(min(4096, size - file.tell())))


def _place(world: World, random: Random) -> Path:
    return random.choice([folders.runs(), world.root / "elsewhere"]) / random.choice(_NAMES)


def _on_the_drive(world: World, random: Random) -> Path:
    """Mostly a new folder, and sometimes one that is in use."""
    backups = world.backups()
    return random.choice(backups).path if backups and random.random() < 0.2 else folders.unused(world.drive, "backup")


# With their weights. Any two of the first may be made at once.
AT_ANY_TIME: dict[Move, int] = {
    start: 8, pause: 4, resume: 14, stop: 4, finish: 2, keep: 3, limit: 4, rename: 4, delete: 7, back_up: 2, restore: 3,
    export: 4, cancel: 4, wait: 8, kill: 5, strike_a_worker: 4, fill_the_disk: 2, damage_the_cache: 2,
}  # fmt: skip
ALONE: dict[Move, int] = {
    copy: 2, add_a_file: 3, damage_a_checkpoint: 2, damage_the_model: 1, unplug_the_drive: 2, mend: 10,
}  # fmt: skip
