"""What is decided before an export: its size, its device, and whether it can be a GGUF."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.devices import card_index
from lowmem_ui.plan.estimate import CUDA_CONTEXT_BYTES
from lowmem_ui.plan.gguf_config import GGUF_ARCHITECTURES, config_obstacle
from lowmem_ui.plan.headers import ITEM_BYTES
from lowmem_ui.plan.layers import for_any_expert, layer_matrices
from lowmem_ui.plan.readings import CardReading, first_full_drive, roomiest
from lowmem_ui.plan.settings import Export
from lowmem_ui.words import in_words

_VRAM_NEEDED_BYTES = CUDA_CONTEXT_BYTES + 600_000_000  # A few blocks, and the check's activations.
# Bits a weight in the layers and in the tables. Those of the K-quants are averages over their mixes.
_GGUF_BITS = {
    "f16": (16, 16),
    "bf16": (16, 16),
    "q8_0": (8.5, 8.5),
    "q6_k": (6.6, 6.6),
    "q5_k_m": (5.7, 6.6),
    "q4_k_m": (4.8, 6.6),
}


def gguf_obstacle(config: dict[str, Any]) -> str | None:
    if config.get("model_type") in GGUF_ARCHITECTURES:
        return config_obstacle(config)
    mapped = ", ".join(family for family in GGUF_ARCHITECTURES if not family.endswith("_text"))
    return (
        f"This model's family ({config.get('model_type')}) has no GGUF mapping here. It trains, and exports for "
        f"transformers, but not for Ollama or LM Studio. These families do: {mapped}."
    )


def has_several_parts(config: dict[str, Any]) -> bool:
    """Whether the text model is one part of a model that also sees or hears."""
    return any(config.get(f"{part}_config") for part in ("text", "vision", "audio"))


def estimated_bytes(base: Base, settings: Export) -> int:
    """The size of a merged model's weights, from headers alone. The export itself checks again, to the byte."""
    tensors = base.tensors()
    in_layers = set(layer_matrices(tensors))
    if settings.to != "gguf":  # transformers loads experts only as floats.
        in_layers = {key for key in in_layers if len(tensors[key].shape) == 2 and for_any_expert(key) == key}
    floats = max((span for span in tensors.values() if "F" in span.dtype), key=lambda span: span.num_bytes)
    float_bits = 8 * ITEM_BYTES[floats.dtype]
    by_target = {"merged": float_bits, "nf4": 4.5, "int8": 8}
    layer_bits, other_bits = (
        _GGUF_BITS[settings.gguf_type] if settings.to == "gguf" else (by_target[settings.to], float_bits)
    )
    total = 0.0
    for key, span in tensors.items():
        num_weights = 2 * span.num_bytes if f"{key}.absmax" in tensors else math.prod(span.shape)
        total += (".weight." not in key) * num_weights * (layer_bits if key in in_layers else other_bits) / 8
    return round(total)


def require_room(writes: Sequence[tuple[Path, int]]) -> None:
    if full := first_full_drive(writes, "the export"):
        raise InputError(f"{full} Free some space, export to another drive, or choose a smaller type.")


def choose_device(asked: str | None, cards: Sequence[CardReading], in_use: Collection[str | None]) -> tuple[str, str]:
    """The device's name and the reason. `in_use` has the UUID of each live run's card, or None if it may take any."""
    if asked == "cpu":
        return asked, "The CPU was asked for."
    if asked:
        index = card_index(asked)
        if index >= len(cards):
            usable = ", ".join(["cpu", *(f"cuda:{number}" for number in range(len(cards)))])
            raise InputError(f"There is no card {asked} that torch can use. Set the device to auto, {usable}.")
        return asked, f"{cards[index].name} was asked for."
    if not cards:
        return "cpu", "The CPU does the work: there is no card that torch can use."
    idle = [card for card in cards if card.uuid not in in_use and None not in in_use]
    if not idle:
        return "cpu", "The CPU does the work: a run needs the card."
    card = roomiest(idle)
    free = f"{card.name} has {in_words(card.memory.free_bytes)} free"
    if card.memory.free_bytes < _VRAM_NEEDED_BYTES:
        return "cpu", f"The CPU does the work: {free}, and an export wants {in_words(_VRAM_NEEDED_BYTES)}."
    return f"cuda:{cards.index(card)}", f"The card does the work: {free}, and no run needs it."
