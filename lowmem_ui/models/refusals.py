"""Refuses a folder or a Hub repository that holds no model which can be trained, and says what to choose instead."""

from pathlib import Path
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.models import formats

INDEX = "model.safetensors.index.json"


def has_safetensors(files: list[str]) -> bool:
    return "model.safetensors" in files or INDEX in files


def require_trainable(name: str, folder: Path, files: list[str], config: dict[str, Any] | None) -> None:
    """`files` are the names of all the model's files, and `config` is its config.json, if it has one."""
    has_weights = has_safetensors(files)
    if not has_weights and "adapter_config.json" in files:
        raise InputError(f"{name} is an adapter, not a model. Give the base model that its adapter_config.json names.")
    if config is None:
        raise InputError(f"{name} has no config.json, so it is not a transformers model. Check the name or folder.")
    if config.get("quantization_config") and not formats.stated_format(config):
        raise InputError(
            f"{name} is quantised with {config['quantization_config']['quant_method'].upper()}, which cannot be "
            "trained. Choose the original model, with quant nf4 if memory is short, or a bitsandbytes 4-bit copy."
        )
    has_others = any(file.endswith((".bin", ".pt", ".pth", ".onnx", ".h5")) for file in files)
    if not has_weights and (folder == Path(name) or has_others):
        raise InputError(f"{name} has no model.safetensors. Choose a copy of the model in the safetensors format.")
