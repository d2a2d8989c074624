"""Throws faults at real runs of a tiny model: python -m scripts.soak [--faults 200] [--seed 0]

Each run meets its faults in real worker processes, and must end with the adapter of a run that met none: bit for bit
if its memory settings never changed, and otherwise within rounding. Needs Linux or macOS.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowmem_ui.plan.settings import Budget
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.events import EventLog, event_line
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.status import read_status
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.train.worker import work_on
from tests.support import faults, models, runs, simulated_card

STEPS, FAULTS_PER_RUN = 24, 10
# Faults that leave the memory settings alone, and faults that change them.
EXACT = ["kill", "kill while saving", "full disk", "damaged checkpoint"]
MOVING = ["out of memory", "budget change"]
SAVE_EVERY = 2


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int  # It is set off once this step has been taken.
    seed: int


class Life:
    """One worker process, which sets off the faults that are due and tells the parent of each as it strikes."""

    def __init__(self, run: RunFolder, on_card: bool, due: list[Fault], pipe: Any) -> None:
        self._run, self._due, self._pipe = run, due, pipe
        self._stack = contextlib.ExitStack()
        self._card: Any = None
        self._ram_faults: Any = None
        self._disk_full_until = 0
        self._file_faults: Any = None
        if on_card:
            simulated_card.install()
            self._card = self._stack.enter_context(simulated_card.SimulatedCard().plugged_in())
        elif any(fault.kind == "out of memory" for fault in due):
            self._ram_faults = self._stack.enter_context(faults.RamFaults())

    def live(self) -> None:
        torch.set_num_threads(1)
        work_on(self._run, self._card or Device(), {}, self._report, lambda: False)

    def _report(self, kind: str, **fields: Any) -> None:
        self._pipe.send((kind, event_line(kind, **fields)))
        if kind == "step" and fields["step"] >= self._disk_full_until:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        if kind == "step" and self._due and fields["step"] >= self._due[0].step and not self._file_faults:
            fault = self._due.pop(0)
            self._pipe.send(("fault", fault))
            self._set_off(fault, random.Random(fault.seed))

    def _set_off(self, fault: Fault, generator: random.Random) -> None:
        match fault.kind:
            case "kill" | "damaged checkpoint":
                _die()
            case "kill while saving":
                self._file_faults = faults.FileFaults([self._run.checkpoints], generator.randint(1, 14), on_fault=_die)
                self._stack.enter_context(self._file_faults.active())
            case "full disk":
                self._disk_full_until = fault.step + SAVE_EVERY + 1
                resource.setrlimit(resource.RLIMIT_FSIZE, (generator.randrange(20_000), resource.RLIM_INFINITY))
            case "out of memory" if self._card:
                self._card.fail_allocation = self._card.num_allocations + generator.randint(1, 900)
            case "out of memory":
                self._ram_faults.countdown = generator.randint(1, 900)
            case "budget change":
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
                vram = generator.choice([1_000_000, 1_300_000, 2_000_000, None]) if self._card else None
                self._run.write_budget(
                    Budget.model_validate(
                        {"vram": vram, "ram": generator.choice(["2GB", None]), "save_every": SAVE_EVERY}
                    )
                )


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _worker(*arguments: Any) -> None:
    Life(*arguments).live()
    os._exit(0)


def finish(run: RunFolder, on_card: bool, due: list[Fault]) -> list[Fault]:
    """Start workers until the run has finished, as a supervisor would. Returns the faults that struck."""
    context, log, struck = multiprocessing.get_context("forkserver"), EventLog(run.events), list[Fault]()
    for _ in range(3 * FAULTS_PER_RUN):
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_worker, args=(run, on_card, due[len(struck) :], sender))
        worker.start()
        sender.close()
        num_before = len(struck)
        with contextlib.suppress(EOFError):
            while True:
                kind, content = receiver.recv()
                struck.append(content) if kind == "fault" else log.append(content, kind=kind)
        worker.join()
        if worker.exitcode == 0:
            return struck
        if len(struck) > num_before and struck[-1].kind == "damaged checkpoint":
            _damage_newest(run, random.Random(struck[-1].seed))
    raise AssertionError(f"{run.path.name} never finished.")


def _damage_newest(run: RunFolder, generator: random.Random) -> None:
    if newest := checkpoints.newest_whole(run.checkpoints):
        name = generator.choice(sorted(path.name for path in newest.iterdir()))
        faults.damage(newest, name, generator.choice(["remove", "truncate", "flip"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, counts, worst = random.Random(arguments.seed), collections.Counter[str](), 0.0
    multiprocessing.set_forkserver_preload(["tests.support.runs", "transformers.models.llama.modeling_llama"])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"LOWMEM_HOME": scratch, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        template = runs.prepare_run(Path(scratch), models.save_model(Path(scratch, "model")), max_steps=STEPS, lr=1e-3)
        calm = runs.copy_run(template, Path(scratch, "calm"))
        finish(calm, on_card=False, due=[])
        for number in range(10**6):
            if counts.total() >= arguments.faults:
                break
            is_exact, on_card = number % 3 == 0, number % 3 == 1
            kinds = generator.choices(EXACT if is_exact else EXACT + 2 * MOVING, k=FAULTS_PER_RUN)
            steps = sorted(generator.sample(range(1, STEPS - 2 * SAVE_EVERY), FAULTS_PER_RUN))
            due = [Fault(kind, step, generator.getrandbits(32)) for kind, step in zip(kinds, steps, strict=True)]
            run = runs.copy_run(template, Path(scratch, f"run-{number}"), {"save_every": SAVE_EVERY})
            counts.update(fault.kind for fault in finish(run, on_card, due))

            status, distance = read_status(run), runs.distance_of_b(run, calm)
            is_same = runs.adapter_bytes(run) == runs.adapter_bytes(calm) if is_exact else distance < 1e-3
            if not is_same or status["state"] != "finished" or len(status["losses"]) != STEPS:
                print(
                    f"Run {number} is {status['state']} with {len(status['losses'])} steps, {distance:.1e} off: {due}"
                )
                return 1
            worst = max(worst, distance)
    print(f"{counts.total()} faults in {number} runs, none lost. The largest distance was {worst:.1e}. {dict(counts)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
