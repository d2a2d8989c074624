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
    shapes = {key: tuple(value.shape) for key, value in Skeleton(config, torch.bfloat16).module.named_parameters()}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(files.header_bytes({key: ("BF16", shape) for key, shape in shapes.items()}))
        for shape in shapes.values():
            values = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(float(len(shape) == 1), 0.02)
            file.write(files.raw_bytes(values))
