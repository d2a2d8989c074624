"""Estimates an export's size before it starts, and checks that the disk has room for it."""

from collections.abc import Sequence
from pathlib import Path

from lowmem_ui.errors import InputError
from lowmem_ui.hardware.readings import first_full_drive
from lowmem_ui.models import formats
from lowmem_ui.models.base import Base
from lowmem_ui.models.gguf.families import GGUF_BITS
from lowmem_ui.models.headers import ITEM_BYTES
from lowmem_ui.models.layers import layer_matrices, without_expert_number
from lowmem_ui.settings.schema import Export


def estimated_bytes(base: Base, settings: Export) -> int:
    """Estimate the size of a merged model's weights from headers alone. The export later checks the exact size."""
    tensors = base.tensors()
    in_layers = set(layer_matrices(tensors))
    if settings.to != "gguf":  # transformers loads experts only as floats.
        in_layers = {key for key in in_layers if len(tensors[key].shape) == 2 and without_expert_number(key) == key}
    floats = max((span for span in tensors.values() if span.is_float), key=lambda span: span.num_bytes)
    float_bits = 8 * ITEM_BYTES[floats.dtype]
    by_target = {"merged": float_bits, **{name: 8 * each.bytes_per_weight for name, each in formats.FORMATS.items()}}
    layer_bits, other_bits = (
        GGUF_BITS[settings.gguf_type] if settings.to == "gguf" else (by_target[settings.to], float_bits)
    )
    keys = (key for key in tensors if not formats.is_companion(key))
    return round(
        sum(formats.num_weights(key, tensors) * (layer_bits if key in in_layers else other_bits) / 8 for key in keys)
    )


def require_room(writes: Sequence[tuple[Path, int]]) -> None:
    if full := first_full_drive(writes, "the export"):
        raise InputError(f"{full} Free some space, export to another drive, or choose a smaller type.")
