"""Writes a model's tensors into safetensors shards, a block at a time."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lowmem_ui import system
from lowmem_ui.plan.headers import ITEM_BYTES
from lowmem_ui.worker.weights import files


@dataclass(frozen=True)
class Output:
    """A tensor that is worked out only as it is written."""

    dtype: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[torch.Tensor]]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def write_shards(folder: Path, outputs: dict[str, Output], shard_bytes: int, on_written: Callable[[int], None]) -> None:
    shards = _divide(outputs, shard_bytes)
    names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        with system.replacing(folder / name) as file:
            file.write(files.header_bytes({key: (output.dtype, output.shape) for key, output in shard.items()}))
            for output in shard.values():
                for block in output.blocks():
                    on_written(file.write(files.raw_bytes(block)))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(output.num_bytes for output in outputs.values())},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        system.write_file(folder / "model.safetensors.index.json", json.dumps(index, indent=2).encode())


def _divide(outputs: dict[str, Output], shard_bytes: int) -> list[dict[str, Output]]:
    shards: list[dict[str, Output]] = []
    room = -1
    for key, output in outputs.items():
        if output.num_bytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][key] = output
        room -= output.num_bytes
    return shards
