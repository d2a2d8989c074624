"""Q4_K, Q5_K and Q6_K, which the gguf package reads but cannot write.

The formats and the method are llama.cpp's (ggml-quants.c): 256 weights make a superblock of small blocks, each
small block's scale is searched for by weighted least squares, and those scales are quantised in their turn.
The searches hold a block in each column, so that every sum runs along whole rows of memory.
"""

import torch
from torch import Tensor


def q4_k(weights: Tensor, importance: Tensor | None = None) -> Tensor:
    head, codes = _with_minimums(weights, importance, top=15, stretches=[step / 10 for step in range(-10, 11)])
    return torch.cat([head, _packed(codes.view(-1, 4, 2, 32), bits=4)], 1)


def q5_k(weights: Tensor, importance: Tensor | None = None) -> Tensor:
    head, codes = _with_minimums(weights, importance, top=31, stretches=[step / 10 for step in range(-5, 11)])
    high, low = (codes >> 4).view(-1, 1, 8, 32), (codes & 15).view(-1, 4, 2, 32)
    return torch.cat([head, _packed(high, bits=1), _packed(low, bits=4)], 1)


def q6_k(weights: Tensor, importance: Tensor | None = None) -> Tensor:
    blocks = weights.float().reshape(-1, 16, 16)
    scales = _symmetric_scales(_in_columns(blocks, 16), None if importance is None else _in_columns(importance, 16))
    scales = scales.view(-1, 16)
    unit = _signed_peak(scales, 1) / -128
    steps = _ratio(scales, unit).round_().clamp_(max=127)
    unit = unit.half()
    codes = _ratio(blocks, (unit.float() * steps)[..., None]).round_().clamp_(-32, 31).add_(32).to(torch.uint8)
    low, high = (codes & 15).view(-1, 2, 2, 64), (codes >> 4).view(-1, 2, 4, 32)
    parts = [_packed(low, bits=4), _packed(high, bits=2), steps.to(torch.int8), unit]
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def _in_columns(values: Tensor, size: int) -> Tensor:
    return values.reshape(-1, size).T.contiguous()


def _with_minimums(
    weights: Tensor, importance: Tensor | None, top: int, stretches: list[float]
) -> tuple[Tensor, Tensor]:
    """Quantise for Q4_K or Q5_K: return each superblock's 16 bytes of scales and minimums, and its codes.

    The codes run from 0 to `top`, and a weight is scale x code - minimum.
    """
    blocks = weights.float().reshape(-1, 8, 32)
    x = _in_columns(blocks, 32)
    if importance is None:
        importance = x.square().mean(0).sqrt() + x.abs()
    else:
        squares = blocks.square()
        importance = _in_columns(
            importance.reshape(blocks.shape) * (squares + 2 * squares.mean((1, 2), True)).sqrt(), 32
        )
    found = torch.stack(_scales_and_minimums(x, importance, top, stretches)).view(2, -1, 8)
    units = found.amax(2, keepdim=True) / 63
    steps = _ratio(found, units).round_().clamp_(0, 63)
    units = units.half()
    scales, minimums = (units.float() * steps)[..., None]
    codes = _ratio(blocks + minimums, scales).round_().clamp_(0, top).to(torch.uint8)

    # Pack the 6-bit scales and minimums: the first four of each take a byte, whose spare bits hold the top bits of the
    # last four.
    first, last = steps.to(torch.uint8).split(4, 2)
    shared = first | (last >> 4 << 6)
    rest = (last[0] & 15) | (last[1] << 4)
    return torch.cat([*units.view(torch.uint8), *shared, rest], 1), codes


def _scales_and_minimums(x: Tensor, importance: Tensor, top: int, stretches: list[float]) -> tuple[Tensor, Tensor]:
    """Find each block's scale and minimum.

    Each try stretches the block's range over slightly more or less than the codes and fits a line; the best wins.
    """
    weighted = importance * x
    sum_w, sum_x = importance.sum(0), weighted.sum(0)
    codes, scratch = torch.empty_like(x), torch.empty_like(x)
    offset, highest = x.amin(0).clamp_(max=0), x.amax(0)

    def sums(stretch: float) -> tuple[Tensor, Tensor, Tensor]:
        factor = ((top + stretch) / (highest - offset)).nan_to_num_(0, 0, 0)
        torch.addcmul(-offset * factor, x, factor, out=codes).round_().clamp_(0, top)
        sum_xc = torch.mul(weighted, codes, out=scratch).sum(0)
        sum_c = torch.mul(importance, codes, out=scratch).sum(0)
        return sum_c, scratch.mul_(codes).sum(0), sum_xc

    # Errors leave out the sum of importance x weight squared, which is the same for every try.
    sum_c, sum_cc, sum_xc = sums(0)
    scale = (highest - offset) / top
    least = scale * (scale * sum_cc + 2 * offset * sum_c - 2 * sum_xc) + offset * (offset * sum_w - 2 * sum_x)
    for stretch in stretches:
        sum_c, sum_cc, sum_xc = sums(stretch)
        determinant = sum_w * sum_cc - sum_c.square()
        new_offset = ((sum_cc * sum_x - sum_c * sum_xc) / determinant).clamp_(max=0)
        new_scale = (sum_xc - new_offset * sum_c) / sum_cc
        error = -(new_scale * sum_xc + new_offset * sum_x)
        is_better = (determinant > 0) & (error < least)
        least, scale, offset = (
            torch.where(is_better, new, old) for new, old in ((error, least), (new_scale, scale), (new_offset, offset))
        )
    return scale, -offset


def _symmetric_scales(x: Tensor, importance: Tensor | None) -> Tensor:
    """Find each block's scale, by trying its largest weight at values near code -32 and keeping the best fit."""
    peak = _signed_peak(x, 0)
    x = _ratio(x, peak)  # Small weights would underflow in the powers below.
    importance = x.square() if importance is None else importance
    weighted = importance * x
    codes, scratch = torch.empty_like(x), torch.empty_like(x)
    most = scale = torch.zeros_like(peak[0])
    for stretch in sorted(range(-9, 10), key=bool):
        torch.mul(x, -(32 + stretch / 10), out=codes).round_().clamp_(-32, 31)
        sum_xc = torch.mul(weighted, codes, out=scratch).sum(0)
        new_scale = sum_xc / codes.square_().mul_(importance).sum(0)
        explained = new_scale * sum_xc
        is_better = explained > most
        most, scale = torch.where(is_better, explained, most), torch.where(is_better, new_scale, scale)
    return scale * peak[0]


def _signed_peak(values: Tensor, axis: int) -> Tensor:
    lowest, highest = values.amin(axis, keepdim=True), values.amax(axis, keepdim=True)
    return torch.where(-lowest > highest, lowest, highest)


def _ratio(values: Tensor, by: Tensor) -> Tensor:
    """Return `values / by`, or zero where `by` is zero."""
    return values * by.reciprocal().nan_to_num_(0, 0, 0)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Pack codes into bytes. Codes that differ only in their third index share a byte, the first in the lowest bits."""
    result = codes[:, :, 0].clone()
    for place in range(1, codes.shape[2]):
        result |= codes[:, :, place] << (place * bits)
    return result.flatten(1)
