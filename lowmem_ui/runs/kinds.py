"""The kinds of run. All have a folder, a budget, events and a supervisor that restarts their worker."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunKind:
    worker: str  # A module that calls `runs.worker_process.serve`.
    waits_for_turn: bool = True  # Whether it queues for its device.
    has_ranks: bool = False  # Whether several devices can share its work, each with a worker.


KINDS = {
    "training": RunKind("lowmem_ui.worker.train", has_ranks=True),
    # An export uses a card only if no run is using it, and so never has to wait.
    "export": RunKind("lowmem_ui.api.export_worker", waits_for_turn=False),
}
