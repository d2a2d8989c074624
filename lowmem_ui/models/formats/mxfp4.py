"""MXFP4, in which gpt-oss publishes its experts: 4-bit floats, with a power of two for every 32 of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lowmem_ui.errors import InputError
from lowmem_ui.models.formats.weight_format import Encoding, Parts, RowRanges, WeightFormat, powers_of_two
from lowmem_ui.models.headers import Span

if TYPE_CHECKING:
    from torch import Tensor

_GROUP_SIZE = 32
_SCALES = ".mxfp4_scales"
_VALUES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


class Mxfp4(WeightFormat):
    name, bytes_per_weight, decoded_type = "mxfp4", 0.5 + 1 / _GROUP_SIZE, "fp32"
    unpacking_bytes = 2
    companion_marks = (_SCALES,)

    def is_stated_by(self, quantization_config: dict[str, Any]) -> bool:
        return quantization_config.get("quant_method") == "mxfp4"

    def arranged(self, tensors: dict[str, Span], quantization_config: dict[str, Any]) -> dict[str, Span]:
        result = dict(tensors)
        for name in (key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")):
            codes, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales", None)
            is_bytes = scales and codes.dtype == "U8" and scales.dtype in ("U8", "F8_E8M0")
            if not (scales and is_bytes and len(scales.shape) == 3 and codes.shape == (*scales.shape, 16)):
                raise InputError(
                    f"{codes.path.name} has no MXFP4 scales that fit {name}_blocks. Download the model again."
                )
            num_experts, num_outputs, num_groups = scales.shape
            result[name] = replace(codes, shape=(num_experts, num_outputs, num_groups * _GROUP_SIZE // 2))
            result[name + _SCALES] = replace(scales, dtype="U8", shape=(scales.num_bytes,))
        return result

    def holds(self, key: str, tensors: dict[str, Span]) -> bool:
        return key + _SCALES in tensors

    def num_weights(self, span: Span) -> int:
        return 2 * span.num_bytes

    def encoding(self, key: str, tensors: dict[str, Span]) -> Encoding:
        num_experts, num_outputs, row_bytes = tensors[key].shape
        num_inputs = 2 * row_bytes
        scales = replace(tensors[key + _SCALES], shape=(num_experts, num_outputs, num_inputs // _GROUP_SIZE))
        shape = (num_experts, num_inputs, num_outputs)
        return Encoding(shape, {"codes": tensors[key], "scales": scales}, decode, _GROUP_SIZE)


def decode(parts: Parts, ranges: RowRanges) -> Iterator[Tensor]:
    """The file has a row for each output and the model a row for each input, so a range is of the file's columns."""
    pairs = _pairs(parts["codes"].device)
    for start, stop in ranges:
        scales = powers_of_two(parts["scales"][:, start // _GROUP_SIZE : stop // _GROUP_SIZE])
        yield _scaled(parts["codes"][:, start // 2 : stop // 2], scales, pairs).T


def _pairs(device: Any) -> Tensor:
    """Return the two floats that each byte stands for, low half first, as one word so that one look-up finds both."""
    import torch

    values = torch.tensor(_VALUES, dtype=torch.float32)
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten().to(device)


def _scaled(codes: Tensor, scales: Tensor, pairs: Tensor) -> Tensor:
    import torch

    values = pairs.index_select(0, codes.int().flatten()).view(torch.float32)
    return values.view(*scales.shape, _GROUP_SIZE).mul_(scales[..., None]).flatten(1)
