"""Runs take turns at a device, in the order in which they were started.

A turn is a numbered ticket that names its run, and counts only while that run is live. So no crash can block the queue.
"""

import contextlib
import os
from pathlib import Path

import filelock

from lowmem_ui import folders
from lowmem_ui.errors import InputError
from lowmem_ui.plan.devices import card_index, rank_devices
from lowmem_ui.plan.readings import usable_cards
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.history import history_of


def join(run: RunFolder) -> None:
    """At the back. If no ticket can be written, as on a full disk, the run does not wait."""
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_folder() / "joining.lock"):
            tickets = _tickets()
            (_folder() / f"{max(tickets, default=0) + 1}.ticket").write_bytes(os.fsencode(run.path))
            for number, holder in tickets.items():
                if holder == run or not holder.is_live():
                    (_folder() / f"{number}.ticket").unlink()


def leave(run: RunFolder) -> None:
    with contextlib.suppress(OSError):
        for number in [number for number, holder in _tickets().items() if holder == run]:
            (_folder() / f"{number}.ticket").unlink()


def waits_for(run: RunFolder) -> RunFolder | None:
    """The nearest run ahead that has, or will have, a device that this one needs."""
    holders = list(_tickets().values())
    ahead = [each for each in holders[: holders.index(run)] if each.is_live()] if run in holders else []
    if not ahead:
        return None
    wanted, needs_all = _devices(run)
    rivals = {each: taken for each in ahead if (taken := _taken_by(each) & wanted)}
    is_blocked = bool(rivals) if needs_all else wanted <= set().union(*rivals.values())
    return list(rivals)[-1] if is_blocked else None


def _devices(run: RunFolder) -> tuple[set[str], bool]:
    """The CPU or some cards' UUIDs, and whether the run needs them all or any one."""
    budget = run.read_budget()
    cards = [card.uuid for card in usable_cards()] if budget.vram != 0 else []
    named = {name if name == "cpu" else cards[card_index(name)] for name in rank_devices(budget) if name}
    return named or set(cards) or {"cpu"}, bool(named)


def _taken_by(run: RunFolder) -> set[str]:
    devices, needs_all = _devices(run)
    with contextlib.suppress(InputError, OSError), history_of(run) as history:
        if not needs_all and history.state == "running" and (card := history.last("device", "card")):
            return {card}
    return devices


def _tickets() -> dict[int, RunFolder]:
    tickets = {}
    for path in _folder().glob("*.ticket"):
        with contextlib.suppress(OSError, ValueError):
            tickets[int(path.stem)] = RunFolder(Path(os.fsdecode(path.read_bytes())))
    return dict(sorted(tickets.items()))


def _folder() -> Path:
    return folders.home() / "queue"
