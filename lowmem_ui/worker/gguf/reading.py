"""Finds each of a model's weights in a GGUF, whether its tensors are fused or apart."""

import re
from dataclasses import replace
from typing import Any

import torch

from lowmem_ui.models.gguf.dialects import in_llama_cpps_terms
from lowmem_ui.models.gguf.header import BrokenFile, Entry, Header
from lowmem_ui.models.gguf.rules import head_size, num_layers
from lowmem_ui.worker.gguf.forms import Form, Forms
from lowmem_ui.worker.gguf.stored import Decode, Packed
from lowmem_ui.worker.model.skeleton import Skeleton
from lowmem_ui.worker.weights.assembled import Experts, Interleaved, Joined
from lowmem_ui.worker.weights.stored import Weight

# RoPE's factors are read into the config. Ollama keeps the towers that see and hear in the same file.
_NOT_WEIGHTS = ("rope_", "v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)")
_QKV = ("attn_q", "attn_k", "attn_v")


def weights_of(header: Header, config: Any, decode: Decode) -> dict[str, Weight]:
    """Return the weights of the model that `config` describes, by its own names. A tied head is left out."""
    skeleton = Skeleton(config, torch.float32)
    finder = _Finder(in_llama_cpps_terms(header), Forms(config, skeleton), config.get_text_config(), decode)
    tied = skeleton.embedding_and_head_names[1] if config.tie_word_embeddings else None
    state = skeleton.module.state_dict()
    weights = {name: finder.weight(name, tuple(tensor.shape)) for name, tensor in state.items() if name != tied}
    if unused := finder.unused():
        raise BrokenFile(f"its header describes a model that has no place for {unused[0]}")
    return weights


class _Finder:
    def __init__(self, header: Header, forms: Forms, config: Any, decode: Decode) -> None:
        self._header, self._forms, self._config, self._decode = header, forms, config, decode
        self._used = {"output.weight"}  # It may repeat the embedding in a family that always ties them.

    def unused(self) -> list[str]:
        """Return the names of the tensors that were not asked for, though they would change the model."""
        drafting = range(num_layers(self._header), self._header["block_count"])

        def is_spare(name: str) -> bool:
            if match := _IN_LAYER.match(name):
                return int(match[1]) in drafting or match[2] in self._forms.family.spare_tensors
            return name.startswith(_NOT_WEIGHTS)

        return sorted(name for name in self._header.tensors.keys() - self._used if not is_spare(name))

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        form = self._forms.of(name)
        if "_exps." in form.name and len(shape) > 1:
            is_fused = form.name in self._header.tensors
            parts = [form] if is_fused else self._forms.of_experts(name)
            return self._experts([Form(part.name) for part in parts], shape)
        if form.name not in self._header.tensors and (weight := self._attention(form, shape)):
            return weight
        return Packed.at(self._entry(form.name, shape), form, shape, self._decode)

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        entry = self._header.entry(name)
        # Converters drop dimensions of size 1.
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise BrokenFile(f"{name} is not of the size that its header's settings call for")
        self._used.add(name)
        return entry

    def _experts(self, forms: list[Form], shape: tuple[int, ...]) -> Weight:
        """Return a layer's stack of expert matrices or biases. Two forms are the gate and the up projection."""
        is_turned = self._forms.family.turns_experts
        count, num_outputs, *inputs = (shape[0], *shape[:0:-1]) if is_turned else shape
        each = (num_outputs // len(forms), *inputs)
        entries = {form: self._entry(form.name, (count, *each)) for form in forms}
        if not inputs:
            biases = [Packed.at(entry, form, (count, *each), self._decode) for form, entry in entries.items()]
            return Interleaved.of(biases, axis=1)

        def expert(number: int) -> Weight:
            parts = [Packed.at(_rows(entry, number, 1), form, each, self._decode) for form, entry in entries.items()]
            return Interleaved.of(parts) if is_turned else Joined.of(parts)

        return Experts.of([expert(number) for number in range(count)], is_turned=is_turned)

    def _attention(self, form: Form, shape: tuple[int, ...]) -> Weight | None:
        """Return a projection of attention that the file fuses where transformers does not, or the reverse."""
        match = _IN_LAYER.match(form.name)
        if not match or match[2] not in (*_QKV, "attn_qkv"):
            return None
        names = [form.name.replace(match[2], part) for part in (*_QKV, "attn_qkv")]
        if names[0 if match[2] == "attn_qkv" else -1] not in self._header.tensors:
            return None
        num_heads = (self._config.num_attention_heads, *[self._config.num_key_value_heads] * 2)
        shapes = [(count * head_size(self._config), *shape[1:]) for count in num_heads]
        if match[2] == "attn_qkv":
            parts = zip(names[:-1], shapes, strict=True)
            return Joined.of(
                [Packed.at(self._entry(name, size), Form(name), size, self._decode) for name, size in parts]
            )
        sizes = [each[0] for each in shapes]
        fused, start = self._entry(names[-1], (sum(sizes), *shape[1:])), sum(sizes[: _QKV.index(match[2])])
        return Packed.at(_rows(fused, start, shape[0]), form, shape, self._decode)


def _rows(entry: Entry, start: int, count: int) -> Entry:
    offset = entry.offset + start * entry.num_bytes // entry.shape[0]
    return replace(entry, offset=offset, shape=(count, *entry.shape[1:]))
