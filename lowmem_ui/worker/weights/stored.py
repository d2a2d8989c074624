"""The forms in which a frozen weight is stored, and how each turns back into numbers.

bitsandbytes costs 40 MB and two seconds to import, so only the form that needs it does.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowmem_ui.plan.headers import Span
from lowmem_ui.worker.weights import files

Parts = Mapping[str, Any]  # A stored weight's tensors. Those named "weight" are only ever sliced by rows.
Blocks = Iterator[tuple[int, torch.Tensor]]  # Each block's first row, and its rows.


@dataclass(frozen=True, eq=False)
class Weight(ABC):
    """A weight that can be read a block at a time."""

    shape: tuple[int, ...]

    @property
    def is_quantised(self) -> bool:
        """If so a linear module's is outputs x inputs, whatever the module's own habit."""
        return False

    @abstractmethod
    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        """Blocks in RAM, each but the last with a `multiple` of rows."""

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        return self.read_whole()[rows]

    def read_whole(self) -> torch.Tensor:
        return next(self.read_blocks(2**62))[1]

    def _row_ranges(self, max_weights: int, multiple: int) -> Iterator[tuple[int, int]]:
        num_rows = self.shape[0]
        most = max(max_weights // math.prod(self.shape[1:]) // multiple, 1) * multiple
        return ((start, min(start + most, num_rows)) for start in range(0, num_rows, most))


@dataclass(frozen=True, eq=False)
class Turned(Weight):
    """The transpose of a matrix, which takes reading it whole. Only GPT-2's small matrices need it."""

    source: Weight

    @classmethod
    def of(cls, source: Weight) -> "Turned":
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
        """The weight in blocks of rows, from its `spans` as read into `parts`, on their device."""

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        parts = {name: _InFile(span) if name == "weight" else files.read(span) for name, span in self.spans.items()}
        return self.blocks(parts, max_weights, multiple)


@dataclass(frozen=True)
class _InFile:
    span: Span

    def __getitem__(self, rows: slice) -> torch.Tensor:
        return files.read(self.span.rows(rows.start, rows.stop))


@dataclass(frozen=True, eq=False)
class Plain(Stored):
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
class Int8(Stored):
    """bitsandbytes' int8 weights, with a scale for each row. Activations stay floats."""

    is_quantised = True

    def blocks(self, parts: Parts, max_weights: int, multiple: int = 1) -> Blocks:
        # In place: bitsandbytes' own routine holds two float copies at once.
        for start, stop in self._row_ranges(max_weights, multiple):
            yield start, parts["weight"][start:stop].float().mul_(parts["scales"][start:stop, None] / 127)


@dataclass(frozen=True, eq=False)
class FourBit(Stored):
    """bitsandbytes' NF4 or FP4. It decodes to the float type that it was made from, as in bitsandbytes."""

    kind: str
    group_size: int
    dtype: torch.dtype
    nested: tuple[int, float] | None  # Group size and offset, if the scales are quantised in their turn.
    is_quantised = True

    def blocks(self, parts: Parts, max_weights: int, multiple: int = 1) -> Blocks:
        from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

        scales = parts["absmax"]
        if self.nested:
            inner = QuantState(
                parts["nested_absmax"], code=parts["nested_quant_map"], blocksize=self.nested[0], dtype=torch.float32
            )
            scales = dequantize_blockwise(scales, inner) + self.nested[1]
        size, columns = self.group_size, self.shape[1]
        for start, stop in self._row_ranges(max_weights, math.lcm(multiple, size // math.gcd(size, columns))):
            first, last = start * columns, stop * columns
            # bitsandbytes' AVX-512 kernel takes the wrong scales where a group spans two rows, so none may.
            width = last - first if (last - first) % size else size
            state = QuantState(
                scales[first // size : math.ceil(last / size)],
                shape=torch.Size(((last - first) // width, width)),
                blocksize=size,
                quant_type=self.kind,
                dtype=self.dtype,
            )
            yield start, dequantize_4bit(parts["weight"][first // 2 : math.ceil(last / 2)], state).view(-1, columns)


def find_stored(tensors: dict[str, Span]) -> dict[str, Stored]:
    """A checkpoint's weights by key, each with the companions that quantisation gave it."""
    companions = (".weight.", ".SCB", ".weight_format")
    return {key: _stored(key, tensors) for key in tensors if not any(mark in key for mark in companions)}


def _stored(key: str, tensors: dict[str, Span]) -> Stored:
    span = tensors[key]
    if span.dtype == "I8" and (scales := tensors.get(f"{key.removesuffix('.weight')}.SCB")):
        return Int8(span.shape, {"weight": span, "scales": scales})
    for kind in ("nf4", "fp4"):
        if description := tensors.get(f"{key}.quant_state.bitsandbytes__{kind}"):
            state = json.loads(bytes(files.raw_bytes(files.read(description))))
            nested = (state["nested_blocksize"], state["nested_offset"]) if "nested_offset" in state else None
            names = ("absmax", "nested_absmax", "nested_quant_map") if nested else ("absmax",)
            packed = replace(span, dtype="U8", shape=(span.num_bytes, 1))  # Whatever type it is stored under.
            spans = {"weight": packed} | {name: tensors[f"{key}.{name}"] for name in names}
            return FourBit(
                tuple(state["shape"]), spans, kind, state["blocksize"], getattr(torch, state["dtype"]), nested
            )
    return Plain.at(span)
