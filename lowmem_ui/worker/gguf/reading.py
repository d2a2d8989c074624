"""Finds each of a model's weights in a GGUF, by the forms in which an export writes them."""

import math
from dataclasses import replace
from typing import Any

import torch

from lowmem_ui.models.gguf.header import BrokenFile, Entry, Header
from lowmem_ui.models.layers import holds_experts
from lowmem_ui.worker.gguf.forms import Form, Forms
from lowmem_ui.worker.gguf.stored import Decode, Packed
from lowmem_ui.worker.model.skeleton import Skeleton
from lowmem_ui.worker.weights.assembled import Experts, Joined
from lowmem_ui.worker.weights.stored import Weight

# RoPE's factors are read into the config. Ollama keeps the towers that see and hear in the same file.
_NOT_WEIGHTS = ("rope_", "v.", "a.", "mm.", "mtp.")


def weights_of(header: Header, config: Any, decode: Decode) -> dict[str, Weight]:
    """Return the weights of the model that `config` describes, by its own names. A tied head is left out."""
    skeleton = Skeleton(config, torch.float32)
    forms, head = Forms(config, skeleton), skeleton.embedding_and_head_names[1]
    weights, used = {}, set()
    for name, tensor in skeleton.module.state_dict().items():
        if name == head and config.tie_word_embeddings:
            continue
        parts = forms.of_experts(name) if holds_experts(tuple(tensor.shape)) else []
        if not parts or parts[0].name not in header.tensors:
            parts = [forms.of(name)]
        weights[name] = _weight([(header.entry(form.name), form) for form in parts], tuple(tensor.shape), decode)
        used |= {form.name for form in parts}
    if unused := sorted(name for name in header.tensors.keys() - used if not name.startswith(_NOT_WEIGHTS)):
        raise BrokenFile(f"its header describes a model that has no place for {unused[0]}")
    return weights


def _weight(parts: list[tuple[Entry, Form]], shape: tuple[int, ...], decode: Decode) -> Weight:
    if holds_experts(shape):
        if any(entry.shape[0] != shape[0] for entry, _ in parts):
            raise BrokenFile(f"{parts[0][1].name} is not of the size that its header's settings call for")
        return Experts.of(
            [
                _weight([(_expert(entry, number), form) for entry, form in parts], shape[1:], decode)
                for number in range(shape[0])
            ]
        )
    shape = (shape[0] // len(parts), *shape[1:])
    for entry, form in parts:
        if (entry.shape[0], math.prod(entry.shape)) != (shape[0], math.prod(shape)):
            raise BrokenFile(f"{form.name} is not of the size that its header's settings call for")
    return Joined.of([Packed.at(entry, form, shape, decode) for entry, form in parts])


def _expert(entry: Entry, number: int) -> Entry:
    return replace(entry, offset=entry.offset + number * entry.num_bytes // entry.shape[0], shape=entry.shape[1:])
