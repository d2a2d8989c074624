"""Quantise weights block by block, into bitsandbytes' own checkpoint format."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from lowmem_ui import system
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.facts import layer_matrices, stored_quantisation, stores_inputs_first
from lowmem_ui.plan.headers import read_header
from lowmem_ui.plan.settings import Quant
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.stored import Blocks, FourBit, Int8, Stored, Turned, Weight, find_stored

GROUP_SIZE = 64  # Blocks with a multiple of this many rows quantise as the whole matrix would.
_BLOCK_WEIGHTS = 2**20


def quantise_block(block: torch.Tensor, quant: Quant) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales of some outputs' rows, in RAM."""
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    if quant == "int8":
        # Always on the CPU: the CUDA kernel takes only fp16, which would round bf16 and fp32 weights first.
        return tuple(int8_vectorwise_quant(block.cpu().float())[:2])
    codes, state = quantize_4bit(block, blocksize=GROUP_SIZE, quant_type="nf4")
    return codes.cpu(), state.absmax.cpu()


@dataclass(frozen=True)
class Packing:
    """The tensors that stand for one quantised matrix in a checkpoint."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    quant: Quant

    def contents(self) -> files.Contents:
        """Its codes, then its scales, then its `description`."""
        if self.quant == "int8":
            return {self.key: ("I8", self.shape), f"{self.key.removesuffix('.weight')}.SCB": ("F32", self.shape[:1])}
        count = math.prod(self.shape)
        return {
            self.key: ("U8", (math.ceil(count / 2), 1)),
            f"{self.key}.absmax": ("F32", (math.ceil(count / GROUP_SIZE),)),
            **{key: (files.TYPE_NAMES[part.dtype], tuple(part.shape)) for key, part in self.description().items()},
        }

    def description(self) -> dict[str, torch.Tensor]:
        if self.quant == "int8":
            return {}
        from bitsandbytes.functional import get_4bit_type

        dtype = str(self.dtype).removeprefix("torch.")
        state = json.dumps({"quant_type": "nf4", "blocksize": GROUP_SIZE, "dtype": dtype, "shape": self.shape})
        padded = bytearray(state.encode() + b" " * (-len(state) % 8))  # Keeps the next tensor aligned.
        return {
            f"{self.key}.quant_map": get_4bit_type("nf4", device="cpu"),
            f"{self.key}.quant_state.bitsandbytes__nf4": torch.frombuffer(padded, dtype=torch.uint8),
        }


def quantised(
    weights: Mapping[str, Stored],
    transposed: Mapping[str, bool],
    quant: Quant,
    cache: Path,
    device: torch.device,
    on_progress: Callable[[int, int], None],
) -> dict[str, Stored]:
    """`weights`, with those named in `transposed` quantised. True there marks one stored as inputs x outputs.

    Each has a file of its own in `cache`, so an interrupted pass goes on where it stopped.
    """
    result = dict(weights)
    if quant == "none" or any(stored.is_quantised for stored in weights.values()):
        return result
    cache.mkdir(parents=True, exist_ok=True)
    for done, (key, is_transposed) in enumerate(transposed.items()):
        path = cache / f"{key}.safetensors"
        if not path.exists():
            on_progress(done, len(transposed))
            with filelock.FileLock(cache / "writing.lock"):  # Another rank may be at the same matrix.
                if not path.exists():
                    _write(path, key, weights[key], is_transposed, quant, device)
        result |= find_stored(read_header(path))
    return result


def _write(path: Path, key: str, stored: Stored, is_transposed: bool, quant: Quant, device: torch.device) -> None:
    weight = Turned.of(stored) if is_transposed else stored
    packing = Packing(key, weight.shape, files.TORCH_TYPES[stored.spans["weight"].dtype], quant)
    all_scales = []
    with system.replacing(path) as file:
        file.write(files.header_bytes(packing.contents()))
        for _, block in weight.read_blocks(_BLOCK_WEIGHTS, GROUP_SIZE):
            codes, scales = quantise_block(block.to(device), quant)
            file.write(files.raw_bytes(codes))
            all_scales.append(scales)
        file.writelines(map(files.raw_bytes, [*all_scales, *packing.description().values()]))


def as_trained(base: Base, quant: Quant) -> dict[str, Weight]:
    """The base's weights as a run with `quant` sees them. What the cache lacks is worked out as it is read."""
    tensors = base.tensors()
    weights: dict[str, Weight] = {**find_stored(tensors)}
    if quant == "none" or stored_quantisation(base.config):
        return weights
    for key in layer_matrices(tensors):
        if (cached := base.quantised_folder(quant) / f"{key}.safetensors").exists():
            weights |= find_stored(read_header(cached))
        else:
            source = Turned.of(weights[key]) if stores_inputs_first(base.config) else weights[key]
            weights[key] = _RoundTrip(source.shape, source, quant)
    return weights


@dataclass(frozen=True, eq=False)
class _RoundTrip(Weight):
    source: Weight
    quant: Quant
    is_quantised = True

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, block in self.source.read_blocks(max_weights, math.lcm(multiple, GROUP_SIZE)):
            codes, scales = quantise_block(block, self.quant)
            shape = tuple(block.shape)
            form = Int8(shape, {}) if self.quant == "int8" else FourBit(shape, {}, "nf4", GROUP_SIZE, block.dtype, None)
            yield start, next(form.blocks({"weight": codes, "scales": scales, "absmax": scales}, 2**62))[1]
