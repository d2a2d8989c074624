"""Faults that must strike inside a worker. Each is set off from outside, by a signal."""

import itertools
import os
import signal

import torch

OUT_OF_MEMORY, DIE_WHILE_SAVING = signal.SIGUSR1, signal.SIGUSR2


def prepare() -> None:
    signal.signal(OUT_OF_MEMORY, _fail_an_allocation)
    signal.signal(DIE_WHILE_SAVING, _die_at_a_sync)


def _fail_an_allocation(*_: object) -> None:
    def ask_too_much(*_: object) -> None:
        hook.remove()
        torch.empty(2**60, dtype=torch.uint8)

    hook = torch.nn.modules.module.register_module_forward_hook(ask_too_much)


def _die_at_a_sync(*_: object) -> None:
    """A checkpoint takes about eight syncs, and the process's number picks one of them."""
    count = itertools.count()

    def sync(descriptor: object) -> None:
        if next(count) == os.getpid() % 8:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = sync  # type: ignore[assignment]
