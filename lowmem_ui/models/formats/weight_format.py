"""The interface of a weight format: how it is recognised, how large it is, and how it is decoded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from lowmem_ui.models.headers import Span
from lowmem_ui.models.layers import experts_in

if TYPE_CHECKING:
    from torch import Tensor

Parts = Mapping[str, Any]  # A stored weight's tensors. The one named "weight" can only be sliced by rows.
RowRanges = Iterable[tuple[int, int]]


@dataclass(frozen=True)
class Encoding:
    """How one matrix is stored, or a stack of experts' matrices, of which `decode` is given one at a time."""

    shape: tuple[int, ...]  # Outputs x inputs. A stack has the shape that the model gives it.
    spans: dict[str, Span]  # The tensors that `decode` is given as its parts.
    decode: Callable[[Parts, RowRanges], Iterator[Tensor]]  # Yields floats for each range, on the parts' device.
    row_multiple: int = 1  # Each range begins at a multiple of this.
    # A card's kernel that multiplies a few rows by the matrix's transpose without decoding it, if there is one.
    multiply: Callable[[Tensor, Parts], Tensor] | None = None

    def experts(self) -> list[Encoding]:
        """Split a stack. Each of its spans has a row for each expert, unless it is a flat one that they all share."""
        spans = {
            name: [span] * self.shape[0] if len(span.shape) == 1 else experts_in(span)
            for name, span in self.spans.items()
        }
        return [
            replace(self, shape=self.shape[1:], spans=dict(zip(spans, each, strict=True)))
            for each in zip(*spans.values(), strict=True)
        ]


class WeightFormat(ABC):
    """A way of storing quantised matrices in a checkpoint.

    The page's process uses this too, so torch and similar libraries may be imported only inside functions that decode.
    """

    name: str
    bytes_per_weight: float  # Scales included.
    decoded_type: str | None = None  # What `decode` yields: fp32, bf16 or fp16. None means the model's own type.
    unpacking_bytes: int = 0  # What `decode` briefly holds for each weight, besides its result.
    companion_marks: tuple[str, ...]  # Substrings that mark the keys of auxiliary tensors, such as scales.

    @abstractmethod
    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool: ...

    def arranged(self, tensors: dict[str, Span], quantization_config: dict[str, Any]) -> dict[str, Span]:
        """Return the tensors of a checkpoint that states this format, as the rest of the program should see them.

        Each weight gets the key that it would have as floats, and its companions get keys with a mark and flat shapes,
        which nothing takes for a matrix. Headers are all there is to judge by, and InputError refuses what cannot fit.
        """
        return tensors

    @abstractmethod
    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        """Whether this tensor is in this format, judging by headers alone. The files may not be downloaded yet."""

    def num_weights(self, span: Span) -> int:
        return math.prod(span.shape)

    @abstractmethod
    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        """Describe how this matrix is stored. The files are downloaded by now, so this may read small tensors."""


def powers_of_two(exponents: Tensor) -> Tensor:
    """Decode E8M0 scales, given as bytes. Each is the exponent field of a 32-bit float."""
    import torch

    return (exponents.int() << 23).view(torch.float32)
