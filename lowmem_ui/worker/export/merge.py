"""The job that merges: read a block of the weights that were trained against, add the adapter, write it."""

import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from lowmem_ui import jobs, system
from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import CHAT_TEMPLATE
from lowmem_ui.plan.hub import COMPANION_PATTERNS
from lowmem_ui.plan.readings import read_disk
from lowmem_ui.runs.trained import Trained
from lowmem_ui.words import in_words
from lowmem_ui.worker.device import HOST
from lowmem_ui.worker.export.deltas import Delta, read_deltas
from lowmem_ui.worker.export.shards import Output, write_shards
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.quantise import quantised
from lowmem_ui.worker.weights.stored import Plain, Stored, find_stored

_BLOCK_WEIGHTS = 2**17  # Stays in the CPU's cache, and below the size for which each allocation is a fresh mapping.
_REPORT_SECONDS = 0.25


def merge(trained: Trained, folder: Path, shard_bytes: int, send: jobs.Send) -> None:
    """Fill `folder` with a model that stock transformers loads."""
    trained.base.download(lambda done, total: send({"done": done, "total": total, "title": "Downloading the base"}))
    outputs = _outputs(trained, send)
    total, done, reported_at = sum(output.num_bytes for output in outputs.values()), 0, 0.0
    if total > (free := read_disk(folder).free_bytes):
        raise InputError(
            f"The merged model takes {in_words(total)}, and the disk holding {folder.parent} has {in_words(free)} "
            "free. Free some space, or export to another drive."
        )

    def on_written(num_bytes: int) -> None:
        nonlocal done, reported_at
        done += num_bytes
        if done == total or time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            send({"done": done, "total": total, "title": "Merging"})

    write_shards(folder, outputs, shard_bytes, on_written)
    _copy_companions(trained, folder)


def _outputs(trained: Trained, send: jobs.Send) -> dict[str, Output]:
    base = trained.base
    originals = find_stored(base.tensors())
    deltas = read_deltas(trained.adapter, base, originals)
    weights = quantised(
        originals,
        {key: delta.transposed for key, delta in deltas.items()},
        trained.quant,
        base.quantised_folder(trained.quant),
        HOST,
        lambda done, total: send({"done": done, "total": total, "title": "Quantising the base again"}),
    )
    plain = [stored.spans["weight"] for stored in originals.values() if isinstance(stored, Plain)]
    float_type = max(plain, key=lambda span: span.num_bytes).dtype
    is_transposed = any(delta.transposed for delta in deltas.values())
    outputs = {}
    for key, stored in weights.items():
        original, delta = originals[key], deltas.get(key)
        dtype = original.spans["weight"].dtype if isinstance(original, Plain) else float_type
        turn = is_transposed and not isinstance(stored, Plain)
        shape = stored.shape[::-1] if turn else stored.shape
        if delta and delta.shape != shape:
            raise InputError(
                f"The adapter was trained on another model: {key} is {shape} in {base.name}, "
                f"and {delta.shape} in the adapter. Name its own model with --base."
            )
        outputs[key] = Output(dtype, shape, partial(_merged_blocks, stored, delta, turn, files.TORCH_TYPES[dtype]))
    return outputs


def _merged_blocks(stored: Stored, delta: Delta | None, turn: bool, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    blocks = stored.read_blocks(_BLOCK_WEIGHTS)
    if turn:
        blocks = iter([(0, torch.cat([block for _, block in blocks]).T)])
    left, right = delta.factors() if delta else (None, None)
    for start, block in blocks:
        if left is not None and right is not None:
            block = block.float().addmm_(left[start : start + len(block)], right)
        yield block.to(dtype)


def _copy_companions(trained: Trained, folder: Path) -> None:
    source = trained.base.folder
    for path in (path for pattern in COMPANION_PATTERNS for path in source.glob(pattern) if path.is_file()):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        system.write_file(target, path.read_bytes())
    if (trained.adapter / CHAT_TEMPLATE).exists():
        system.write_file(folder / CHAT_TEMPLATE, (trained.adapter / CHAT_TEMPLATE).read_bytes())
    config = {name: value for name, value in trained.base.config.items() if name != "quantization_config"}
    system.write_file(folder / "config.json", json.dumps(config, indent=2).encode())


def _job(request: jobs.Message, send: jobs.Send) -> None:
    merge(Trained.model_validate(request["trained"]), Path(request["folder"]), request["shard_bytes"], send)


if __name__ == "__main__":
    jobs.serve(_job)
