"""What a PEFT LoRA folder changes in its base, by the keys of the base's own files."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import Base, read_json
from lowmem_ui.plan.headers import Span, read_header
from lowmem_ui.runs.trained import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lowmem_ui.worker.weights import files

_PAIR_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Options that say where an adapter went or how it was trained, and so change nothing in a merge.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision",
    "target_modules", "task_type",
}  # fmt: skip
_IMPLEMENTED = {"peft_type", "r", "lora_alpha", "fan_in_fan_out", "init_lora_weights"}


@dataclass(frozen=True)
class Delta:
    """`scale` x B x A, for a weight that is outputs x inputs, or the other way round if `transposed`."""

    a: Span
    b: Span
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.b.shape[0], self.a.shape[1]
        return (inputs, outputs) if self.transposed else (outputs, inputs)

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is the change to the weight as it is stored."""
        a, b = files.read(self.a).float(), files.read(self.b).float() * self.scale
        return (a.T, b.T) if self.transposed else (b, a)


def read_deltas(adapter: Path, base: Base, keys: Collection[str]) -> dict[str, Delta]:
    config = read_json(adapter / ADAPTER_CONFIG)
    _require_plain_lora(config)
    pairs: dict[str, dict[str, Span]] = {}
    for key, span in read_header(adapter / ADAPTER_WEIGHTS).items():
        if not (match := _PAIR_KEY.fullmatch(key)):
            raise InputError(f"The adapter holds {key}, which cannot be merged. Merge this adapter with PEFT.")
        pairs.setdefault(f"{match[1]}.weight", {})[match[2]] = span
    if not pairs or any(len(pair) != 2 for pair in pairs.values()):
        raise InputError(f"{adapter / ADAPTER_WEIGHTS} lacks some of its matrices. Save the adapter again.")
    on_disk = _keys_on_disk(pairs, base, keys)
    scale, transposed = config["lora_alpha"] / config["r"], bool(config.get("fan_in_fan_out"))
    return {on_disk[name]: Delta(pair["A"], pair["B"], scale, transposed) for name, pair in pairs.items()}


def _require_plain_lora(config: dict[str, Any]) -> None:
    unknown = [name for name, value in config.items() if value and name not in _HARMLESS | _IMPLEMENTED]
    unknown += ["peft_type"] * (config.get("peft_type") != "LORA")
    unknown += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in (True, False, "gaussian"))
    if unknown:
        raise InputError(f"The adapter uses {unknown[0]} = {config.get(unknown[0])}, which cannot be merged. Use PEFT.")


def _keys_on_disk(names: Collection[str], base: Base, keys: Collection[str]) -> dict[str, str]:
    """Most names are keys already. For the rest the model is built, which costs seconds of imports."""
    found = {name: key for name in names for key in (name.partition(".")[2], name) if key in keys}
    if len(found) < len(names):
        from lowmem_ui.worker.model.skeleton import Skeleton, read_config

        found = Skeleton(read_config(base.folder), torch.float32).keys_on_disk(keys)
    if missing := [name for name in names if name not in found]:
        raise InputError(f"The adapter changes {missing[0]}, which {base.name} lacks. Name its own model with --base.")
    return found
