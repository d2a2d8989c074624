"""bitsandbytes' NF4, and its FP4, which has the same size. Both decode to the float type that they were made from."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lowmem_ui.models.formats.weight_format import Encoding, Parts, RowRanges, WeightFormat
from lowmem_ui.models.headers import Span

if TYPE_CHECKING:
    from torch import Tensor


class FourBit(WeightFormat):
    name, bytes_per_weight = "nf4", 0.5 + 4 / 64
    companion_marks = (".weight.",)

    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool:
        # Its oldest configs name no method, and nor do MLX's.
        method = quantization_config.get("quant_method")
        is_own = method == "bitsandbytes" if method else bool(quantization_config.get("load_in_4bit"))
        return is_own and not quantization_config.get("load_in_8bit")

    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        return _description(key, tensors) is not None

    def num_weights(self, span: Span) -> int:
        # A byte holds two weights. The header's shape is one column, of bytes or another type.
        return 2 * span.num_bytes

    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        description = _description(key, tensors)
        assert description
        state = json.loads(description.read())
        names = ("absmax", "nested_absmax", "nested_quant_map") if "nested_offset" in state else ("absmax",)
        packed = replace(tensors[key], dtype="U8", shape=(tensors[key].num_bytes, 1))
        spans = {"weight": packed} | {name: tensors[f"{key}.{name}"] for name in names}
        shape, size = tuple(state["shape"]), state["blocksize"]
        kernel = partial(multiply, state) if shape[1] % size == 0 else None
        return Encoding(shape, spans, partial(decode, state), size // math.gcd(size, shape[1]), kernel)


def _description(key: str, tensors: dict[str, Span]) -> Span | None:
    return tensors.get(f"{key}.quant_state.bitsandbytes__nf4") or tensors.get(f"{key}.quant_state.bitsandbytes__fp4")


def _scales(state: dict[str, Any], parts: Parts) -> Any:
    import torch
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    if "nested_offset" not in state:
        return parts["absmax"]
    # The scales are themselves quantised (double quantisation).
    inner = QuantState(
        parts["nested_absmax"], code=parts["nested_quant_map"], blocksize=state["nested_blocksize"], dtype=torch.float32
    )
    return dequantize_blockwise(parts["absmax"], inner) + state["nested_offset"]


def multiply(state: dict[str, Any], rows: Tensor, parts: Parts) -> Any:
    import torch
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import QuantState

    whole = QuantState(
        _scales(state, parts),
        shape=torch.Size(state["shape"]),
        blocksize=state["blocksize"],
        quant_type=state["quant_type"],
        dtype=rows.dtype,
    )
    return matmul_4bit(rows.contiguous(), parts["weight"], whole)


def decode(state: dict[str, Any], parts: Parts, ranges: RowRanges) -> Iterator[Tensor]:
    """Yield each range of rows, dequantised. `state` is the description that bitsandbytes stores beside the matrix."""
    import torch
    from bitsandbytes.functional import QuantState, dequantize_4bit

    scales, size, columns = _scales(state, parts), state["blocksize"], state["shape"][1]
    for start, stop in ranges:
        first, last = start * columns, stop * columns
        # bitsandbytes' AVX-512 kernel takes the wrong scales if a group spans two rows, so use a shape in which none
        # does.
        width = last - first if (last - first) % size else size
        of_block = QuantState(
            scales[first // size : math.ceil(last / size)],
            shape=torch.Size(((last - first) // width, width)),
            blocksize=size,
            quant_type=state["quant_type"],
            dtype=getattr(torch, state["dtype"]),
        )
        yield dequantize_4bit(parts["weight"][first // 2 : math.ceil(last / 2)], of_block).view(-1, columns)
