"""Downloads the weights that a run needs. Where the disk is short, each file is quantised as it arrives and deleted."""

from collections.abc import Callable
from pathlib import Path

import filelock
import torch

from lowmem_ui import jobs, system
from lowmem_ui.errors import InputError
from lowmem_ui.hardware.readings import first_full_drive
from lowmem_ui.models import hub, hub_compat, outages
from lowmem_ui.models.base import Base
from lowmem_ui.models.headers import read_header
from lowmem_ui.models.layers import layer_matrices
from lowmem_ui.models.lean_copy import LeanCopy
from lowmem_ui.settings.schema import Quant
from lowmem_ui.worker.weights.quantise import matrices_in, write_quantised

_OnProgress = Callable[[int, int], None]


def fetch(base: Base, quant: Quant, device: torch.device, on_progress: _OnProgress) -> None:
    if not (copy := LeanCopy.if_needed(base, quant)):
        base.download(on_progress)
        return
    copy.folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(copy.folder / "writing.lock"):  # Another rank may be at it.
        _fill(copy, device, on_progress)


def fetch_in_job(base: Base, quant: Quant, device: torch.device, notify: jobs.Notify) -> None:
    with outages.transferring_in_job(notify):
        fetch(base, quant, device, jobs.progress(notify, "Downloading the base"))


def _fill(copy: LeanCopy, device: torch.device, on_progress: _OnProgress) -> None:
    base, sizes, shards = copy.base, copy.sizes(quantised=False), copy.missing_shards()
    matrices, total, done = set(layer_matrices(base.tensors())), sum(sizes[shard.name] for shard in shards), 0
    # Files arrive in a cache of their own, so that none is deleted which the user or another program downloaded.
    arriving = copy.folder / "arriving"
    snapshot = hub_compat.snapshot_in(arriving, base.name, base.revision)
    if not arriving.exists() and (full := first_full_drive([(copy.folder, copy.disk_bytes())], "the quantised model")):
        raise InputError(f"{full} Free some space, and go on: what has been quantised is kept.")

    def report(num_bytes: int, _: int = 0) -> None:
        on_progress(done + num_bytes, total)

    for shard in shards:
        source: Path = shard if shard.exists() else snapshot / shard.name
        snapshot.mkdir(parents=True, exist_ok=True)
        hub.download(base.name, base.revision, [source], report)
        spans = read_header(source)
        group = {name: each for key in spans if key in matrices for name, each in matrices_in(base, key, spans).items()}
        others = {key: span for key, span in spans.items() if key not in matrices}
        done += sizes[shard.name]
        write_quantised(copy.folder / shard.name, group, copy.quant, device, others, lambda: report(0))
        system.remove_folder(arriving)
    system.remove_folder(arriving)
