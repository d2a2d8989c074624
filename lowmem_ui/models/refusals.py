"""Refuses a folder or a Hub repository that holds no model which can be trained, and says what to choose instead."""

import contextlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hf

from lowmem_ui.errors import InputError
from lowmem_ui.models import formats

INDEX = "model.safetensors.index.json"
_TIMEOUT_SECONDS = 5
# Older quantisers leave config.json as it was, and are known by a file of their own.
_QUANTISERS_FILES = {
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "hf_quant_config.json": "ModelOpt",
    "output.safetensors": "EXL2",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANTISED_SUFFIX = re.compile(
    r"[-_.](awq|gptq|mlx|exl[23]|hqq|aqlm|eetq|dwq|autoround|quantized|(nv|mx)?fp[48]|int[2-8]|w\d+a\d+|\d+-?bits?"
    r"|\d+([._]\d+)?bpw)([-_.].*)?$",
    re.IGNORECASE,
)


def has_safetensors(files: list[str]) -> bool:
    return "model.safetensors" in files or INDEX in files


def require_trainable(name: str, folder: Path, files: list[str], config: dict[str, Any] | None) -> None:
    """`files` are the names of all the model's files, and `config` is its config.json, if it has one."""
    has_weights, is_local = has_safetensors(files), folder == Path(name)
    if not has_weights and "adapter_config.json" in files:
        raise InputError(f"{name} is an adapter, not a model. Give the base model that its adapter_config.json names.")
    if config is None:
        raise InputError(f"{name} has no config.json, so it is not a transformers model. Check the name or folder.")
    if method := _unsupported_method(config, files):
        raise InputError(
            f"{name} is quantised with {method}, which cannot be trained. "
            f"{_original_in_words(name, config, is_local=is_local)}, with quant nf4 if memory is short."
        )
    has_others = any(file.endswith((".bin", ".pt", ".pth", ".onnx", ".h5")) for file in files)
    if not has_weights and (is_local or has_others):
        raise InputError(f"{name} has no model.safetensors. Choose a copy of the model in the safetensors format.")


def _unsupported_method(config: dict[str, Any], files: list[str]) -> str | None:
    """Name the way in which the model is quantised, or return None if it is not, or is in one of our formats."""
    # MLX may also keep the quantization_config of the model that it converted.
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return "MLX"
    if formats.stated_format(config):
        return None
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    options = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if not options:
        return next((f"{method} (it has {file})" for file, method in _QUANTISERS_FILES.items() if file in files), None)
    if not isinstance(options, dict) or not options.get("quant_method"):
        return "a method that its config.json does not name"
    if options["quant_method"] == "compressed-tensors":
        return f"compressed-tensors ({options.get('format', 'no stated format')})"
    return str(options["quant_method"]).upper()


def _original_in_words(name: str, config: dict[str, Any], *, is_local: bool) -> str:
    own_name = Path(name).name
    named = {"model card": _base_on_card(name, is_local=is_local), "config.json": config.get("_name_or_path")}
    for source, original in named.items():
        # Either may name this very model, another quantised one, or a folder on its maker's machine.
        is_hub_name = isinstance(original, str) and _HUB_NAME.fullmatch(original)
        if is_hub_name and Path(original).name != own_name and not _QUANTISED_SUFFIX.search(original):
            return f"Its {source} names {original} as the original. Choose that"
    if (guess := _QUANTISED_SUFFIX.sub("", own_name)) not in ("", own_name):
        return f"Going by its name alone, the original is probably called {guess}. Choose that"
    return "Choose the original model"


def _base_on_card(name: str, *, is_local: bool) -> Any:
    """Return the model card's `base_model`, unless it lists several, as that of a merge does."""
    with contextlib.suppress(Exception):  # The refusal stands whatever is wrong with the card or the network.
        if is_local:
            card: Any = hf.metadata_load(Path(name) / "README.md")
        else:
            card = hf.model_info(name, timeout=_TIMEOUT_SECONDS).card_data
        named = card.get("base_model")
        return named[0] if isinstance(named, list) and len(named) == 1 else named
    return None
