"""Walks at random through what users and machines do to runs: python -m scripts.soak [--moves 2000] [--seed 0]

The runs are real, with their own supervisors, workers and backups, on a tiny model. After every move, no file of the
user's has changed, no saved step is lost, each status is true and nothing hangs. Every run must end within rounding of
one that was left alone. The seed fixes the moves, but not how far the runs have got at each. Needs Linux.
"""

import argparse
import collections
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from random import Random

import psutil

from lowmem_ui import api, folders
from lowmem_ui.runs.folder import RunFolder
from scripts.soak import checks, inside, moves
from scripts.soak.moves import Move
from scripts.soak.world import SETTINGS, World
from tests.support import forking, models, runs

_HANG_SECONDS = 120
_SHARE_AT_ONCE = 0.2


@contextlib.contextmanager
def new_world(root: Path) -> Iterator[World]:
    os.environ |= {"LOWMEM_HOME": str(root / "home"), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with forking.quick_starts(inside.__name__) as server:
        model, data = models.save_model(root / "model"), runs.write_data(root / "data.json")
        world = World(root, model, data, psutil.Process(server.pid))
        for folder in (folders.runs(), root / "elsewhere", root / "exports", world.drive):
            folder.mkdir(parents=True)
        for quant in ("none", "nf4"):
            reference = api.train(model, data, root / "references" / quant, quant=quant, keep_every=1, **SETTINGS)
            assert api.wait(reference)["state"] == "finished"
            world.references[quant] = RunFolder(Path(reference))
        yield world


def make(world: World, chosen: list[Move], random: Random) -> list[str]:
    """Make these moves at once, mostly on the same run. Returns how each ended."""
    known, endings = world.runs() or [RunFolder(world.root / "no run")], ["hung"] * len(chosen)
    live = [run for run in known if run.is_live()]
    run = random.choice(
        live if live and chosen[0] not in (moves.resume, moves.delete) and random.random() < 0.6 else known
    )

    def play(place: int, move: Move, run: RunFolder, random: Random) -> None:
        try:
            move(world, run, random)
            endings[place] = "done"
        except moves.NotNow:
            endings[place] = "not now"
        except (api.InputError, api.JobError, OSError) as error:
            endings[place] = f"{'refused' if isinstance(error, api.InputError) else 'failed'}: {error}"
        except BaseException:
            endings[place] = f"crashed: {traceback.format_exc()}"

    targets = [run, run if random.random() < 0.7 else random.choice(known)]
    threads = [
        threading.Thread(target=play, args=(place, move, targets[place], Random(random.random())), daemon=True)
        for place, move in enumerate(chosen)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(_HANG_SECONDS)
    return [
        f"{move.__name__} {each.path.name}: {end}" for move, each, end in zip(chosen, targets, endings, strict=False)
    ]


def walk(world: World, num_moves: int, random: Random, log: collections.deque[str]) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    weights = moves.AT_ANY_TIME | moves.ALONE
    while counts.total() < num_moves:
        if not world.runs():
            moves.mend(world)
        chosen: list[Move] = random.choices(list(weights), list(weights.values())) if world.runs() else [moves.start]
        if chosen[0] in moves.AT_ANY_TIME and random.random() < _SHARE_AT_ONCE:
            chosen += random.choices(list(moves.AT_ANY_TIME), list(moves.AT_ANY_TIME.values()))
        lines = make(world, chosen, Random(random.random()))
        log.append(" || ".join(lines))
        endings = [line.split(": ")[1] for line in lines]
        assert not {"hung", "crashed"} & set(endings)
        counts.update(ending for ending in endings if ending != "not now")
        checks.check_everything(world)
    return counts


def finish_all(world: World) -> None:
    moves.mend(world)

    def all_have_finished() -> None:
        statuses = [api.status(run.path) for run in world.runs()]
        for status in statuses:
            api.limit(status["folder"], ram="auto")
            if status["is_paused"] or not status["is_live"]:
                api.resume(status["folder"])
        assert all(status["state"] == "finished" for status in statuses), [each["activity"] for each in statuses]

    checks.eventually(all_have_finished, 3 * _HANG_SECONDS)
    checks.check_everything(world)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, log = parser.parse_args(), collections.deque[str](maxlen=25)
    root = Path(tempfile.mkdtemp(prefix="soak-")).resolve()
    with new_world(root) as world:
        try:
            counts = walk(world, arguments.moves, Random(arguments.seed), log)
            finish_all(world)
        except (AssertionError, OSError, api.InputError):
            print(*log, traceback.format_exc(), f"Its folders are kept in {root}", sep="\n")
            return 1
    shutil.rmtree(root, ignore_errors=True)
    print(
        f"{counts.total()} moves ({', '.join(f'{count} {name}' for name, count in counts.most_common())}), and nothing "
        f"lost. {len(world.compared)} results were compared, and the furthest was {world.worst_distance:.1e} off."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
