"""8-bit floats, with a scale for each tile of a matrix. Activations stay floats, so no FP8 arithmetic is needed.

A tile is a block, a row or the whole matrix. That covers transformers' `fp8` and `fbgemm_fp8`, and compressed-tensors'
`float-quantized`, which differ only in what they call the scales and in how their configs state the tiles.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lowmem_ui.errors import InputError
from lowmem_ui.models.formats.weight_format import Encoding, Parts, RowRanges, WeightFormat, powers_of_two
from lowmem_ui.models.headers import Span

if TYPE_CHECKING:
    from torch import Tensor

_Tile = tuple[int, int]
_SCALES = ".fp8_scales"
_CODE_TYPES = ("F8_E4M3", "F8_E5M2")
# These serve kernels that quantise activations or the key-value cache, and the zero points of symmetric scales are 0.
_UNUSED = re.compile(
    r"(activation_scale|\.qscale_act|\.(in|out)put_scale(_ub)?|attn\.(q|k|v|kv|prob)_scale|\.[a-z]+_zero_point)$"
)


@dataclass(frozen=True)
class _Scales(Span):
    """A weight's scales as one flat list, with the rows and columns that each of them covers."""

    tile: _Tile


class Fp8(WeightFormat):
    name, bytes_per_weight, decoded_type = "fp8", 1.0, "fp32"
    unpacking_bytes = 2
    companion_marks = (_SCALES,)

    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool:
        method = quantization_config.get("quant_method")
        if method != "compressed-tensors":
            return method in ("fp8", "fbgemm_fp8")
        schemes = _schemes(quantization_config)
        is_dense = (quantization_config.get("sparsity_config") or {}).get("format", "dense") == "dense"
        is_rotated = bool(quantization_config.get("transform_config"))
        return bool(schemes) and all(map(_is_plain_fp8, schemes)) and is_dense and not is_rotated

    def arranged(self, tensors: dict[str, Span], quantization_config: dict[str, Any]) -> dict[str, Span]:
        result = {key: span for key, span in tensors.items() if not _UNUSED.search(key)}
        tiles = _stated_tiles(quantization_config)
        for key, span in tensors.items():
            source = next((name for name in _scale_keys(key, span) if name in tensors), None)
            if source is None:
                continue
            scales = result.pop(source)
            if span.dtype not in _CODE_TYPES or len(span.shape) not in (2, 3):
                raise InputError(
                    f"{span.path.name} has scales for {key}, which is not a matrix of 8-bit floats, so it cannot be "
                    "trained. Choose the model's 16-bit version."
                )
            # FBGEMM scales each output. Those are the columns of a stack of experts, whatever shape its scales have.
            by_column = len(span.shape) == 3 and quantization_config["quant_method"] == "fbgemm_fp8"
            tile = _tile(key, span, scales, [(span.shape[1], 1)] if by_column else tiles, by_column=by_column)
            dtype = "U8" if scales.dtype == "F8_E8M0" else scales.dtype
            result[key + _SCALES] = _Scales(scales.path, scales.offset, dtype, (math.prod(scales.shape),), tile)
        return result

    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        return key + _SCALES in tensors

    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        codes, scales = tensors[key], tensors[key + _SCALES]
        assert isinstance(scales, _Scales)
        spans = {"weight": codes, "scales": scales}
        if len(codes.shape) == 3 and scales.shape[0] > 1:
            spans["scales"] = replace(scales, shape=(codes.shape[0], scales.shape[0] // codes.shape[0]))
        return Encoding(codes.shape, spans, partial(decode, scales.tile, codes.shape[-1]))


def _schemes(quantization_config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return how each of compressed-tensors' groups of modules stores its weights."""
    groups = (quantization_config.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def _is_plain_fp8(scheme: dict[str, Any]) -> bool:
    is_reordered = scheme.get("actorder") in (True, "group", "dynamic")
    is_symmetric = scheme.get("symmetric", True)
    return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and is_symmetric and not is_reordered


def _stated_tiles(quantization_config: dict[str, Any]) -> list[_Tile]:
    """Return the sizes of tile that the config names. Older ones write a block as "128x128"."""
    stated = [quantization_config.get("weight_block_size")]
    for scheme in _schemes(quantization_config):
        stated += [scheme.get("block_structure"), [1, scheme.get("group_size")]]
    texts = ("x".join(map(str, each)) if isinstance(each, list) else str(each) for each in stated)
    sides = (re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text) for text in texts)
    return [(int(match[1]), int(match[2])) for match in sides if match]


def _scale_keys(key: str, span: Span) -> list[str]:
    """Return the keys that this tensor's scales may have. Some models have a `scale` of their own beside a float."""
    if span.is_float:
        return [f"{key}_scale_inv", f"{key}_scale"] if key.endswith(".weight") else []
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def _tile(key: str, codes: Span, scales: Span, stated: list[_Tile], *, by_column: bool) -> _Tile:
    """Return the rows and columns that one scale covers.

    The config's sizes come first, since shapes cannot tell two blocks of 96 rows from one of 128 and a last one of 64.
    """
    *stack, rows, columns = codes.shape
    count = math.prod(scales.shape)
    if count == 1:
        return rows, columns
    own = scales.shape[len(stack) :]
    grid = (1, math.prod(own)) if by_column else (*own, 1, 1)[:2]
    is_known = scales.is_float or scales.dtype in ("U8", "F8_E8M0")
    if is_known and count and len(own) <= 2 and list(scales.shape[: len(stack)]) == stack:
        even = [] if rows % grid[0] or columns % grid[1] or by_column else [(rows // grid[0], columns // grid[1])]
        for height, width in stated + even:
            if (math.ceil(rows / height), math.ceil(columns / width)) == grid:
                return height, width
    raise InputError(
        f"{codes.path.name} has {scales.dtype} scales of shape {scales.shape} for {key}, which is {codes.shape}, and "
        "config.json states no blocks that fit them. Download the model again, or choose its 16-bit version."
    )


def decode(tile: _Tile, columns: int, parts: Parts, ranges: RowRanges) -> Iterator[Tensor]:
    grid = parts["scales"].view(-1, math.ceil(columns / tile[1]))
    for start, stop in ranges:
        yield _scaled(parts["weight"][start:stop], start, grid, tile)


def _scaled(codes: Tensor, first_row: int, grid: Tensor, tile: _Tile) -> Tensor:
    """Scale in place, so that there is never a scale for each weight. The last tile of a row may be narrower."""
    import torch

    (block, factor), (height, width) = _as_floats(codes), tile
    scales = grid[torch.arange(first_row, first_row + len(block), device=grid.device) // height]
    scales = (powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()) * factor
    num_whole, rest = divmod(block.shape[1], width)
    block[:, : num_whole * width].view(len(block), num_whole, width).mul_(scales[:, :num_whole, None])
    if rest:
        block[:, -rest:].mul_(scales[:, -1:])
    return block


def _as_floats(codes: Tensor) -> tuple[Tensor, int]:
    """Return 32-bit floats, and the factor by which they are too small.

    On a CPU torch converts E4M3 one value at a time. Moving its bits into those of an fp16 is ten times as quick.
    """
    import torch

    if not codes.is_cpu or codes.dtype != torch.float8_e4m3fn:
        return codes.float(), 1
    # Widening repeats the sign, and the copy that lands in the exponent is cleared. The two biases differ by 8.
    halves = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float(), 2**8
