"""Writes a model's config as GGUF metadata."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gguf
import torch
from transformers import PreTrainedConfig

from lowmem_ui.errors import InputError
from lowmem_ui.models.gguf.families import FAMILIES, refusal
from lowmem_ui.worker import compat


def unknown_keys(config: Any) -> set[str]:
    """Return the text config's keys that its family does not list, such as those added by a newer transformers."""
    parts = (config.get_text_config(), PreTrainedConfig)
    declared, of_all = ({field.name for field in dataclasses.fields(each)} for each in parts)
    return declared - of_all - FAMILIES[config.model_type].config_keys


def require_statable(config: Any) -> None:
    """Raise InputError if the config has a setting that a GGUF cannot express."""
    text = config.get_text_config()
    unusual = [key for key in sorted(unknown_keys(config)) if getattr(text, key) != getattr(type(text), key, None)]
    settings = FAMILIES[config.model_type].obstacles(config.to_dict())
    if message := refusal([*settings, *(f"{key} = {getattr(text, key)}" for key in unusual)]):
        raise InputError(message)


def describe(writer: Any, whole_config: Any, on_note: Callable[[str], None]) -> dict[str, torch.Tensor]:
    """Add the text model's config to a GGUFWriter. Returns the tensors that RoPE needs, which no checkpoint has."""
    family, config = FAMILIES[whole_config.model_type], whole_config.get_text_config()

    def scaled(kind: str, layer_type: str | None) -> tuple[list[float], float]:
        frequencies, scale = compat.rope_frequencies(kind, config, layer_type)
        return frequencies.tolist(), float(scale)

    values, tensors = family.rope.write(config, scaled)
    values["vocab_size"] = config.vocab_size
    for rule in family.rules:
        values |= rule.write(config)
    if window := family.ignored_window(config.to_dict()):
        values["context_length"] = window
        on_note(
            f"llama.cpp ignores this model's sliding window, so the GGUF states a context of {window} tokens, not "
            f"{config.max_position_embeddings}. Up to there it is the same model. For more, export --to merged."
        )
    if family.rope.is_rounded(config):
        on_note("llama.cpp rounds this family's RoPE slightly differently from transformers, in every GGUF of it.")
    for key, value in values.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{family.architecture}.{key}", value, kind)
    return {name: torch.tensor(factors, dtype=torch.float32) for name, factors in tensors.items()}
