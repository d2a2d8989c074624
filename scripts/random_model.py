"""A model with random weights, written a tensor at a time, for benchmarks that need a shape and no download."""

from pathlib import Path
from typing import Any

import torch

from lowmem_ui.worker.model.skeleton import Skeleton
from lowmem_ui.worker.weights import files


def write_random_model(folder: Path, config: Any) -> None:
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes: dict[str, tuple[int, ...]] = {}
    for name, weight in Skeleton(config, torch.bfloat16).module.named_parameters():
        shapes |= _as_published(name, tuple(weight.shape))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(files.header_bytes({key: ("BF16", shape) for key, shape in shapes.items()}))
        for shape in shapes.values():
            values = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(float(len(shape) == 1), 0.02)
            file.write(files.raw_bytes(values))


def _as_published(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Checkpoints keep each expert's matrices apart."""
    owner, _, last = name.rpartition(".")
    if not owner.endswith(".experts"):
        return {name: shape}
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    size = (shape[1] // len(parts), shape[2])
    return {f"{owner}.{number}.{part}.weight": size for number in range(shape[0]) for part in parts}
