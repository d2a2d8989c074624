"""Quantise weights block by block into a cache, in bitsandbytes' own checkpoint format."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from lowmem_ui import system
from lowmem_ui.plan.headers import read_header
from lowmem_ui.plan.settings import Quant
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.stored import Plain, Stored, find_stored

_BLOCK_WEIGHTS = 2**20
_GROUP_SIZE = 64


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
    if quant == "none" or not all(isinstance(stored, Plain) for stored in weights.values()):
        return result
    cache.mkdir(parents=True, exist_ok=True)
    for done, (key, is_transposed) in enumerate(transposed.items()):
        path = cache / f"{key}.safetensors"
        if not path.exists():
            on_progress(done, len(transposed))
            with system.replacing(path) as file:
                blocks = _blocks(weights[key], is_transposed)
                file.writelines(files.serialised(_nf4(key, blocks, device) if quant == "nf4" else _int8(key, blocks)))
        result |= find_stored(read_header(path))
    return result


def _blocks(stored: Stored, transposed: bool) -> Iterator[torch.Tensor]:
    """Blocks of outputs, each a whole number of groups, so that they quantise as the whole matrix would."""
    span = stored.spans["weight"]
    num_rows, columns = reversed(span.shape) if transposed else span.shape
    step = max(_BLOCK_WEIGHTS // columns // _GROUP_SIZE, 1) * _GROUP_SIZE
    if transposed:
        return (block.contiguous() for block in files.read(span).T.split(step))
    return (files.read(span.rows(start, start + step)) for start in range(0, num_rows, step))


def _nf4(key: str, blocks: Iterator[torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    from bitsandbytes.functional import quantize_4bit

    packed, scales, num_weights = [], [], 0
    for block in blocks:
        codes, state = quantize_4bit(block.to(device), blocksize=_GROUP_SIZE, quant_type="nf4")
        packed.append(codes.cpu())
        scales.append(state.absmax.cpu())
        num_weights += math.prod(block.shape)
    state.absmax, state.shape = torch.cat(scales), (num_weights // block.shape[1], block.shape[1])
    return {key: torch.cat(packed)} | {f"{key}.{name}": part for name, part in state.as_dict(packed=True).items()}


def _int8(key: str, blocks: Iterator[torch.Tensor]) -> dict[str, torch.Tensor]:
    from bitsandbytes.functional import int8_vectorwise_quant

    # Always on the CPU: the CUDA kernel takes only fp16, which would round bf16 and fp32 weights first.
    codes, scales = zip(*(int8_vectorwise_quant(block.float())[:2] for block in blocks), strict=True)
    return {key: torch.cat(codes), f"{key.removesuffix('.weight')}.SCB": torch.cat(scales)}
