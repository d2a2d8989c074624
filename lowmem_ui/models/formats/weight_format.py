"""The interface of a weight format: how it is recognised, how large it is, and how it is decoded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowmem_ui.models.headers import Span

if TYPE_CHECKING:
    from torch import Tensor

Parts = Mapping[str, Any]  # A stored weight's tensors. The one named "weight" can only be sliced by rows.
RowRanges = Iterable[tuple[int, int]]


@dataclass(frozen=True)
class Encoding:
    """How one matrix is stored."""

    shape: tuple[int, ...]  # Outputs x inputs.
    spans: dict[str, Span]  # The tensors that `decode` is given as its parts.
    decode: Callable[[Parts, RowRanges], Iterator[Tensor]]  # Yields floats for each range, on the parts' device.
    row_multiple: int = 1  # Each range begins at a multiple of this.


class WeightFormat(ABC):
    """A way of storing quantised matrices in a checkpoint.

    The page's process uses this too, so torch and similar libraries may be imported only inside functions that decode.
    """

    name: str
    bytes_per_weight: float  # Scales included.
    decoded_type: str | None = None  # What `decode` yields: fp32, bf16 or fp16. None means the model's own type.
    companion_marks: tuple[str, ...]  # Substrings that mark the keys of auxiliary tensors, such as scales.

    @abstractmethod
    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool: ...

    @abstractmethod
    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        """Whether this tensor is in this format, judging by headers alone. The files may not be downloaded yet."""

    def num_weights(self, span: Span) -> int:
        return math.prod(span.shape)

    @abstractmethod
    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        """Describe how this matrix is stored. The files are downloaded by now, so this may read small tensors."""
