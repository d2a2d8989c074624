"""Which of a checkpoint's tensors are in its layers, which are quantised and which get an adapter.

It goes by names and shapes alone, so the plan, the worker and the export agree with no model built.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from lowmem_ui.models.headers import Span

_LAYER_KEY = re.compile(r"(.*?(?:^|\.))(\d+)\.(.+)")
_OUTSIDE_TEXT_MODEL = re.compile(r"vision|visual|image|audio|(^|\.)mtp")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)(\d+)\.")
# These are never quantised or adapted. Small errors in a router would send tokens to other experts, and some families
# store a norm as a matrix.
_KEPT_AS_FLOATS = re.compile(r"router|norm|(^|\.)(gate|shared_expert_gate)\.")
_MIXES_TOKENS = re.compile(r"att(n|ention)|mixer|mamba|(^|\.)conv\.|temporal")
_REFUSED_BY_PEFT = re.compile(r"(mixer|mamba)\.out_proj$")  # Mamba's kernels read this weight, and skip its module.
_LEAST_EXPERT_SIDE = 16  # This tells stacked experts from a convolution, whose kernel is shorter.


def is_outside_text_model(name: str) -> bool:
    """Whether a tensor is outside the text model: in a vision or audio tower, or a multi-token prediction head."""
    return bool(_OUTSIDE_TEXT_MODEL.search(name))


def split_layer_key(key: str) -> tuple[int, str] | None:
    """Split a tensor's key into its layer number and its name within that layer. Return None if it is in no layer."""
    return (int(match[2]), match[3]) if (match := _LAYER_KEY.fullmatch(key)) else None


def layers_of(tensors: dict[str, Span]) -> list[dict[str, Span]]:
    """Each layer's tensors, by their names within it."""
    layers: dict[str, dict[str, Span]] = defaultdict(dict)
    for key, match in _stack(tensors).items():
        layers[match[2]][match[3]] = tensors[key]
    return list(layers.values())


def layer_matrices(tensors: dict[str, Span]) -> list[str]:
    """Return the keys of the layers' matrices, which are the tensors that get quantised."""
    return [key for key, match in _stack(tensors).items() if is_quantised(match[3], tensors[key].shape)]


def is_quantised(name: str, shape: tuple[int, ...]) -> bool:
    is_matrix = name.endswith(".weight") and len(shape) == 2
    return (is_matrix or holds_experts(shape)) and not _KEPT_AS_FLOATS.search(name)


def holds_experts(shape: tuple[int, ...]) -> bool:
    """Whether a tensor of this shape is a stack of matrices, one for each of a layer's experts."""
    return len(shape) == 3 and min(shape[1:]) >= _LEAST_EXPERT_SIDE


def experts_in(span: Span) -> list[Span]:
    return [replace(span.rows(number, number + 1), shape=span.shape[1:]) for number in range(span.shape[0])]


def without_expert_number(name: str) -> str:
    """The name without its expert's number, if it has one."""
    return _EXPERT_NUMBER.sub("", name)


def is_adapted(name: str, modules: str | None, *, has_experts: bool) -> bool:
    """Whether a linear module gets an adapter, by its name within a layer and the recipe's `modules`."""
    if without_expert_number(name) != name or _KEPT_AS_FLOATS.search(f"{name}.") or _REFUSED_BY_PEFT.search(name):
        return False
    part = "attention" if _MIXES_TOKENS.search(name) else "mlp"
    wanted = (modules or ("attention" if has_experts else "all")).split(",")
    return any(each in ("all", part) or f".{name.lower()}".endswith(f".{each}") for each in wanted)


def stores_inputs_first(config: dict[str, Any]) -> bool:
    """Whether the layers' matrices are stored as inputs x outputs. An adapter's own fan_in_fan_out is unreliable."""
    return config.get("model_type") in ("gpt2", "openai-gpt")


def _stack(tensors: dict[str, Span]) -> dict[str, re.Match[str]]:
    """Return the parsed keys of the text model's layers, taken to be its largest numbered stack of modules."""
    matches = {key: match for key in tensors if (match := _LAYER_KEY.fullmatch(key))}
    sizes: dict[str, int] = defaultdict(int)
    for key, match in matches.items():
        sizes[match[1]] += tensors[key].num_bytes
    heaviest = max((name for name in sizes if not is_outside_text_model(name)), key=sizes.__getitem__, default=None)
    return {key: match for key, match in matches.items() if match[1] == heaviest}
