"""Merge arithmetic that preserves small updates, and gives the same bits on any device and for any block size."""

import hashlib
import math

import torch

# How many low mantissa bits of an fp32 each type lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_FP32_DIGITS, _FP64_DIGITS = 24, 53
_FRACTION_BITS = 14
_LEAST_EXPONENT = -100  # Keeps a grid's step within fp32's normal range.


class ExactProduct:
    """The matrix product `left @ right`, with the same bits whatever the order in which a library adds its terms.

    Each row of `left` and each column of `right` is rounded to a grid that is fine enough to lose almost nothing of
    fp32, and coarse enough that every partial sum is exact in fp64.
    """

    def __init__(self, left: torch.Tensor, right: torch.Tensor) -> None:
        digits = min((_FP64_DIGITS - (len(right) - 1).bit_length()) // 2, _FP32_DIGITS)
        self._left, self._negated_right = _on_grid(left, 1, digits), -_on_grid(right, 0, digits).double()

    def add_to(self, block: torch.Tensor, first_row: int) -> torch.Tensor:
        left = self._left[first_row : first_row + len(block)].to(block.device).double()
        return subtract(block, (left @ self._negated_right.to(block.device)).float())


def _on_grid(factor: torch.Tensor, dim: int, digits: int) -> torch.Tensor:
    exponents = factor.abs().amax(dim, keepdim=True).frexp().exponent.clamp(min=_LEAST_EXPONENT)
    step = torch.ldexp(torch.ones(exponents.shape), exponents - digits)
    return (factor / step).round_().mul_(step)


def subtract(block: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    """Subtract `amounts` from `block`, modifying both, so that a zero amount leaves every bit of `block` alone.

    Adding 0 first turns -0 into 0, whose subtraction keeps even the sign of a zero.
    """
    return block.sub_(amounts.add_(0.0))


class Noise:
    """A random number for each of a tensor's elements, which depends only on the tensor's name and the element's place.

    It is a multiplicative hash: the top bits of the row's random number times the column's.
    """

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        sizes = [shape[0], math.prod(shape[1:])]
        content = bytearray(hashlib.shake_128(name.encode()).digest(4 * sum(sizes)))
        self._rows, self._columns = (torch.frombuffer(content, dtype=torch.int32) | 1).split(sizes)

    def bits(self, block: torch.Tensor, first_row: int, num_bits: int) -> torch.Tensor:
        rows = self._rows[first_row : first_row + len(block)].to(block.device)
        bits: torch.Tensor = (rows[:, None] * self._columns.to(block.device)).view(block.shape)
        return bits.bitwise_right_shift_(32 - num_bits).bitwise_and_(2**num_bits - 1)

    def fractions(self, block: torch.Tensor, first_row: int) -> torch.Tensor:
        """Return numbers between 0 and 1, far enough from both that fp32's own error moves no weight off its grid."""
        return self.bits(block, first_row, _FRACTION_BITS).float().add_(0.5).div_(2**_FRACTION_BITS)


class StochasticRounding:
    """Rounds to a 16-bit type at random, favouring the nearer neighbour, so that an update survives on average.

    Rounding to nearest would undo any update of less than half a step to a weight that started in that type.
    """

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._dtype, self._num_bits, self._noise = dtype, _DROPPED_BITS[dtype], Noise(name, shape)

    @staticmethod
    def suits(dtype: torch.dtype | None) -> bool:
        return dtype in _DROPPED_BITS

    def __call__(self, block: torch.Tensor, first_row: int) -> torch.Tensor:
        """Round an fp32 block. A value that the type holds exactly is kept, and a finite one stays finite."""
        most = torch.finfo(self._dtype).max
        if all(abs(end.item()) <= most for end in block.aminmax()):
            return self._rounded(block, first_row)
        return torch.where(block.isfinite(), self._rounded(block.clamp(-most, most), first_row), block.to(self._dtype))

    def _rounded(self, block: torch.Tensor, first_row: int) -> torch.Tensor:
        bits = self._noise.bits(block, first_row, self._num_bits)
        bits.add_(block.view(torch.int32)).bitwise_and_(-(2**self._num_bits))
        return bits.view(torch.float32).to(self._dtype)
