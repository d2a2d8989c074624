"""bitsandbytes' int8 weights, with a scale for each row. Activations stay floats."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lowmem_ui.models.formats.weight_format import Encoding, Parts, RowRanges, WeightFormat
from lowmem_ui.models.headers import Span

if TYPE_CHECKING:
    from torch import Tensor


class Int8(WeightFormat):
    name, bytes_per_weight, decoded_type = "int8", 1.0, "fp32"
    companion_marks = (".SCB", ".weight_format")

    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool:
        return bool(quantization_config.get("load_in_8bit"))

    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        return tensors[key].dtype == "I8" and scales_key(key) in tensors

    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        return Encoding(tensors[key].shape, {"weight": tensors[key], "scales": tensors[scales_key(key)]}, decode)


def scales_key(key: str) -> str:
    return f"{key.removesuffix('.weight')}.SCB"


def decode(parts: Parts, ranges: RowRanges) -> Iterator[Tensor]:
    # Scale in place, because bitsandbytes' own routine holds two float copies at once.
    for start, stop in ranges:
        yield parts["weight"][start:stop].float().mul_(parts["scales"][start:stop, None] / 127)
