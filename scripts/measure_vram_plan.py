"""Planned and counted VRAM for two and four layers of Llama-3-70B's width: python -m scripts.measure_vram_plan

It runs on the tests' simulated card, which counts every tensor but knows nothing of CUDA's own share. It takes 11 GB of
temporary disk space. The exit code is 1 if a plan is below its peak, or more than 15% above it.
"""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig

from lowmem_ui.hardware.devices.cuda import Cuda
from lowmem_ui.models.base import find_base
from lowmem_ui.plan.estimate import Footprint, peak
from lowmem_ui.plan.forecast import Rows, workload_of
from lowmem_ui.plan.split import choose
from lowmem_ui.settings.schema import Recipe
from scripts.random_model import write_random_model
from tests.support import engine, simulated_card

_LENGTH = 128
_WIDTH = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def measure(num_layers: int, folder: Path) -> tuple[int, int]:
    """Everything that can stay on the card does, so that the two sizes differ by two whole layers."""
    write_random_model(folder, LlamaConfig(vocab_size=128256, num_hidden_layers=num_layers, **_WIDTH))
    recipe = Recipe(quant="nf4", batch_size=1)
    work = workload_of(find_base(str(folder)), recipe, Rows([_LENGTH], _LENGTH), "bf16", Cuda())
    work = dataclasses.replace(work, runtime=Footprint(0))
    layout = choose(work, Footprint(10**10, 24 * 10**9))
    assert layout
    with simulated_card.SimulatedCard().plugged_in() as card:
        stepper = engine.build_stepper(folder, recipe, card, layout, torch.bfloat16)
        card.peak_bytes = 0
        stepper.gradients([dataclasses.replace(row, labels=row.input_ids) for row in engine.random_rows([_LENGTH])])
    return peak(work, layout).vram_bytes, card.peak_bytes


def main() -> int:
    simulated_card.install()
    results = {}
    for num_layers in (2, 4):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LOWMEM_HOME"] = scratch
            results[f"{num_layers} layers"] = measure(num_layers, Path(scratch, "model"))
    few, many = results.values()
    results["Each layer"] = ((many[0] - few[0]) // 2, (many[1] - few[1]) // 2)
    for name, (planned, counted) in results.items():
        print(f"| {name} | {planned / 1e9:.3f} | {counted / 1e9:.3f} | {planned / counted:.3f} |")
    return 0 if all(1 <= planned / counted <= 1.15 for planned, counted in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
