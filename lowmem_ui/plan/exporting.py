"""Estimates an export's size before it starts, and checks that the disk has room for it."""

import math
from collections.abc import Sequence
from pathlib import Path

from lowmem_ui.errors import InputError
from lowmem_ui.hardware.readings import first_full_drive
from lowmem_ui.models import formats
from lowmem_ui.models.base import Base
from lowmem_ui.models.gguf.families import GGUF_BITS
from lowmem_ui.models.headers import ITEM_BYTES
from lowmem_ui.models.layers import layer_matrices, without_expert_number
from lowmem_ui.settings.schema import DEFAULT_GGUF_TYPE, Export


def estimated_bytes(base: Base, settings: Export) -> int:
    """Estimate the size of a merged model's weights from headers alone. The export later checks the exact size."""
    tensors = base.tensors()
    in_layers = set(layer_matrices(tensors))
    if settings.to != "gguf":  # transformers loads experts only as floats.
        in_layers = {key for key in in_layers if len(tensors[key].shape) == 2 and without_expert_number(key) == key}
    if settings.to == "gguf" and base.is_gguf:
        return _rewritten_bytes(base, settings, in_layers)
    float_bits = 8 * ITEM_BYTES[base.float_type()]
    by_target = {"merged": float_bits, **{name: 8 * each.bytes_per_weight for name, each in formats.FORMATS.items()}}
    layer_bits, other_bits = (
        GGUF_BITS[settings.gguf_type or DEFAULT_GGUF_TYPE]
        if settings.to == "gguf"
        else (by_target[settings.to], float_bits)
    )
    keys = (key for key in tensors if not formats.is_companion(key))
    return round(
        sum(formats.num_weights(key, tensors) * (layer_bits if key in in_layers else other_bits) / 8 for key in keys)
    )


def _rewritten_bytes(base: Base, settings: Export, in_layers: set[str]) -> int:
    """Estimate a GGUF that is made from a GGUF. If its type is yet to be chosen, this allows for the default."""
    tensors = base.tensors()
    total = sum(span.num_bytes for span in tensors.values())
    if settings.gguf_type == "source":
        return total
    bits = GGUF_BITS[settings.gguf_type or DEFAULT_GGUF_TYPE][0]
    changed = [tensors[key] for key in in_layers if len(tensors[key].shape) == 2]
    return total + round(sum(math.prod(span.shape) * bits / 8 - span.num_bytes for span in changed))


def require_room(writes: Sequence[tuple[Path, int]]) -> None:
    if full := first_full_drive(writes, "the export"):
        raise InputError(f"{full} Free some space, export to another drive, or choose a smaller type.")
