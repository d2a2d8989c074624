"""The formats, other than plain floats, in which a checkpoint may store its matrices."""

import math
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.models.formats.bnb_4bit import FourBit
from lowmem_ui.models.formats.bnb_int8 import Int8
from lowmem_ui.models.formats.fp8 import Fp8
from lowmem_ui.models.formats.mxfp4 import Mxfp4
from lowmem_ui.models.formats.weight_format import WeightFormat
from lowmem_ui.models.headers import Span

FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Int8(), FourBit(), Fp8(), Mxfp4())}

GGUF_MARK = {"quantization_config": {"quant_method": "gguf"}}


def stated_format(config: dict[str, Any]) -> WeightFormat | None:
    """The format that a model's config says its weights come in. None for floats, and for an unknown one."""
    options = config.get("quantization_config")
    if not options or not isinstance(options, dict):
        return None
    return next((each for each in FORMATS.values() if each.is_stated_by(options)), None)


def stored_quantisation(config: dict[str, Any]) -> str | None:
    return found.name if (found := stated_format(config)) else "gguf" if is_from_gguf(config) else None


def is_from_gguf(config: dict[str, Any]) -> bool:
    """Whether this is the config that we made for a GGUF, where each tensor has a type of its own."""
    return config.get("quantization_config") == GGUF_MARK["quantization_config"]


def format_of(key: str, tensors: dict[str, Span]) -> WeightFormat | None:
    """Return the format that a tensor is stored in, or None if it is not quantised."""
    return next((each for each in FORMATS.values() if each.holds(key, tensors)), None)


def is_companion(key: str) -> bool:
    """Whether a tensor only says how to decode another, as scales do."""
    return any(mark in key for each in FORMATS.values() for mark in each.companion_marks)


def num_weights(key: str, tensors: dict[str, Span]) -> int:
    found = format_of(key, tensors)
    return found.num_weights(tensors[key]) if found else math.prod(tensors[key].shape)


def arranged(tensors: dict[str, Span], config: dict[str, Any]) -> dict[str, Span]:
    """Return a checkpoint's tensors with each weight under the key that it would have as floats."""
    if found := stated_format(config):
        tensors = found.arranged(tensors, config["quantization_config"])
    _require_decodable(tensors)
    return tensors


def _require_decodable(tensors: dict[str, Span]) -> None:
    """Refuse 8-bit floats that belong to no known format, since they are meaningless without their scales."""
    for key, span in tensors.items():
        if span.dtype.startswith("F8") and not is_companion(key) and not format_of(key, tensors):
            raise InputError(
                f"{span.path.name} stores {key} as {span.dtype}, which cannot be trained. "
                "Choose the model's 16-bit version."
            )
