"""Quantise weights block by block, into bitsandbytes' own checkpoint format."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from lowmem_ui import system
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.facts import stored_quantisation
from lowmem_ui.plan.headers import read_header
from lowmem_ui.plan.layers import experts_in, for_any_expert, holds_experts, layer_matrices, stores_inputs_first
from lowmem_ui.plan.settings import Quant
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.assembled import Experts
from lowmem_ui.worker.weights.stored import Blocks, FourBit, Int8, Plain, Turned, Weight, find_stored

GROUP_SIZE = 64  # Blocks with a multiple of this many rows quantise as the whole matrix would.
_BLOCK_WEIGHTS = 2**20
_Group = dict[str, tuple[Weight, torch.dtype]]


def quantise_block(block: torch.Tensor, quant: Quant) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales of some outputs' rows, in RAM."""
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    if quant == "int8":
        # Always on the CPU: the CUDA kernel takes only fp16, which would round bf16 and fp32 weights first.
        return tuple(int8_vectorwise_quant(block.cpu().float())[:2])
    codes, state = quantize_4bit(block, blocksize=GROUP_SIZE, quant_type="nf4")
    return codes.cpu(), state.absmax.cpu()


@dataclass(frozen=True)
class QuantisedMatrix:
    """The tensors that stand for one quantised matrix in a checkpoint."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    quant: Quant

    def contents(self) -> files.Contents:
        """Its codes, then its scales, then what says how to read them."""
        if self.quant == "int8":
            return {self.key: ("I8", self.shape), f"{self.key.removesuffix('.weight')}.SCB": ("F32", self.shape[:1])}
        count = math.prod(self.shape)
        return {
            self.key: ("U8", (math.ceil(count / 2), 1)),
            f"{self.key}.absmax": ("F32", (math.ceil(count / GROUP_SIZE),)),
            **{key: (files.TYPE_NAMES[part.dtype], tuple(part.shape)) for key, part in self._description().items()},
        }

    def chunks(self, blocks: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[memoryview]:
        """The bytes of its `contents`, given what `quantise_block` made of each block."""
        all_scales = []
        for codes, scales in blocks:
            all_scales.append(scales)
            yield files.raw_bytes(codes)
        yield from map(files.raw_bytes, [*all_scales, *self._description().values()])

    def _description(self) -> dict[str, torch.Tensor]:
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


def fill_cache(base: Base, quant: Quant, device: torch.device, on_progress: Callable[[int, int], None]) -> None:
    """Quantise what the cache lacks. It is many files, so an interrupted pass goes on where it stopped."""
    groups = _by_cache_file(base, quant)
    for done, (path, group) in enumerate(groups.items()):
        if not path.exists():
            on_progress(done, len(groups))
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.parent / "writing.lock"):  # Another rank may be at the same file.
                if not path.exists():
                    _write(path, group, quant, device)


def as_trained(base: Base, quant: Quant) -> dict[str, Weight]:
    """The base's weights as a run with `quant` sees them. What the cache lacks is worked out as it is read."""
    found: dict[str, Weight] = {}
    for path, group in _by_cache_file(base, quant).items():
        unwritten = {key: _RoundTrip(weight.shape, weight, quant) for key, (weight, _) in group.items()}
        found |= find_stored(read_header(path)) if path.exists() else unwritten
    weights: dict[str, Weight] = {}
    for key, stored in find_stored(base.tensors()).items():
        if _expert_key(key, 0) in found:
            weights[key] = Experts.of([found[_expert_key(key, number)] for number in range(stored.shape[0])])
        else:
            weights[key] = found.get(key, stored)
    return weights


def _by_cache_file(base: Base, quant: Quant) -> dict[Path, _Group]:
    """The matrices to quantise. Each has a file of its own, except that a layer's experts share."""
    groups: dict[Path, _Group] = defaultdict(dict)
    tensors, folder = base.tensors(), base.quantised_folder(quant)
    for key in [] if quant == "none" or stored_quantisation(base.config) else layer_matrices(tensors):
        span = tensors[key]
        spans = {key: span}
        if holds_experts(span.shape):
            spans = {_expert_key(key, number): each for number, each in enumerate(experts_in(span))}
        for name, each in spans.items():
            weight = Turned.of(Plain.at(each)) if stores_inputs_first(base.config) else Plain.at(each)
            groups[folder / f"{for_any_expert(key)}.safetensors"][name] = weight, files.TORCH_TYPES[span.dtype]
    return groups


def _expert_key(key: str, number: int) -> str:
    return f"{key.removesuffix('.weight')}.expert_{number}.weight"


def _write(path: Path, group: _Group, quant: Quant, device: torch.device) -> None:
    matrices = [QuantisedMatrix(key, weight.shape, dtype, quant) for key, (weight, dtype) in group.items()]
    with system.replacing(path) as file:
        file.write(files.header_bytes({key: entry for each in matrices for key, entry in each.contents().items()}))
        for matrix in matrices:
            blocks = group[matrix.key][0].read_blocks(_BLOCK_WEIGHTS, GROUP_SIZE)
            file.writelines(matrix.chunks(quantise_block(block.to(device), quant) for _, block in blocks))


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
