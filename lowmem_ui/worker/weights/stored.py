"""Frozen weights that are read a block at a time: plain ones, and those in any of `models/formats/`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lowmem_ui.models import formats
from lowmem_ui.models.formats.weight_format import Encoding, Parts
from lowmem_ui.models.headers import Span
from lowmem_ui.worker.weights import files

Blocks = Iterator[tuple[int, torch.Tensor]]  # Pairs of a block's first row index and its rows.


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """A weight that can be read a block at a time."""

    shape: tuple[int, ...]

    @property
    def is_quantised(self) -> bool:
        """Whether it is quantised. If so, a linear weight is outputs x inputs, however its module stores it."""
        return False

    @abstractmethod
    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        """Yield blocks of about `max_weights` values in RAM. Each but the last has a multiple of `multiple` rows."""

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        return self.read_whole()[rows]

    def read_whole(self) -> torch.Tensor:
        return next(self.read_blocks(2**62))[1]

    def _row_ranges(self, max_weights: int, multiple: int) -> Iterator[tuple[int, int]]:
        num_rows = self.shape[0]
        most = max(max_weights // math.prod(self.shape[1:]) // multiple, 1) * multiple
        return ((start, min(start + most, num_rows)) for start in range(0, num_rows, most))


@dataclass(frozen=True, eq=False)
class Transposed(Weight):
    """The transpose of a matrix, which requires reading it whole. Only GPT-2's small matrices need it."""

    source: Weight

    @classmethod
    def of(cls, source: Weight) -> "Transposed":
        return cls(source.shape[::-1], source)

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        whole = self.source.read_whole().T
        return ((start, whole[start:stop].contiguous()) for start, stop in self._row_ranges(max_weights, multiple))


@dataclass(frozen=True, eq=False)
class Stored(Weight):
    """A weight in a safetensors file."""

    spans: dict[str, Span]

    @abstractmethod
    def blocks(self, parts: Parts, max_weights: int, multiple: int = 1) -> Blocks:
        """Yield the weight in blocks of rows, from `parts` (its `spans`, already loaded) and on their device."""

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        return self.blocks(self._parts_in_file(), max_weights, multiple)

    def _parts_in_file(self) -> Parts:
        return {name: InFile(span) if name == "weight" else files.read(span) for name, span in self.spans.items()}


@dataclass(frozen=True)
class InFile:
    span: Span

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return files.read(self.span.rows(rows.start, rows.stop))


@dataclass(frozen=True, eq=False)
class Plain(Stored):
    """An unquantised weight, stored as a single tensor."""

    @classmethod
    def at(cls, span: Span) -> "Plain":
        return cls(span.shape, {"weight": span})

    def blocks(self, parts: Parts, max_weights: int, multiple: int = 1) -> Blocks:
        return ((start, parts["weight"][start:stop]) for start, stop in self._row_ranges(max_weights, multiple))

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        span = self.spans["weight"]
        if not span.shape or not span.num_bytes:
            return iter([(0, files.read(span))])
        return super().read_blocks(max_weights, multiple)

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        return files.read_rows(self.spans["weight"], rows).view(-1, *self.shape[1:])


@dataclass(frozen=True, eq=False)
class Encoded(Stored):
    """A weight stored in a quantised format, which is decoded a block at a time."""

    encoding: Encoding

    is_quantised = True

    def blocks(self, parts: Parts, max_weights: int, multiple: int = 1) -> Blocks:
        ranges = list(self._row_ranges(max_weights, math.lcm(multiple, self.encoding.row_multiple)))
        decoded = self.encoding.decode(parts, ranges)
        # `zip` would keep each block alive while the next is decoded.
        return ((start, next(decoded)) for start, _ in ranges)

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        """Decode only these rows and their groups, since an embedding is looked up at every step."""
        size = self.encoding.row_multiple
        ranges = [(start, min(start + size, self.shape[0])) for start in (row - row % size for row in rows)]
        groups = self.encoding.decode(self._parts_in_file(), ranges)
        return torch.stack([group[row % size] for row, group in zip(rows, groups, strict=True)])


@dataclass(frozen=True, eq=False)
class EncodedStack(Weight):
    """A layer's experts, stored as one quantised tensor and decoded one at a time."""

    experts: list[Encoded]

    is_quantised = True

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, stop in self._row_ranges(max_weights, multiple):
            yield start, torch.stack([expert.read_whole() for expert in self.experts[start:stop]])


def find_stored(tensors: dict[str, Span]) -> dict[str, Weight]:
    """Return a checkpoint's weights by key, each grouped with its quantisation tensors, such as scales."""
    found: dict[str, Weight] = {}
    for key in (key for key in tensors if not formats.is_companion(key)):
        encoding = weight_format.encoding(key, tensors) if (weight_format := formats.format_of(key, tensors)) else None
        if encoding is None:
            found[key] = Plain.at(tensors[key])
        elif len(encoding.shape) == 3:
            experts = [Encoded(each.shape, each.spans, each) for each in encoding.experts()]
            found[key] = EncodedStack(encoding.shape, experts)
        else:
            found[key] = Encoded(encoding.shape, encoding.spans, encoding)
    return found
