"""The name and the form that llama.cpp wants for each of a model's tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from lowmem_ui.errors import InputError
from lowmem_ui.models.gguf.families import GGUF_ARCHITECTURES, LAYERS_OF_27B, assumed_query_scalar
from lowmem_ui.worker.gguf.hyperparameters import head_size
from lowmem_ui.worker.model.skeleton import Skeleton

# GGUF names that the gguf package's table lacks, keyed by the tensor's name within its layer.
_NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_OF_EXPERTS = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "down_proj": ["ffn_down_exps"]}


@dataclass(frozen=True)
class Form:
    """A tensor's name in a GGUF, and how its values there differ from transformers'.

    The GGUF holds (value + shift) x factor, perhaps with the rows or columns in another order.
    """

    name: str
    shift: float = 0.0
    factor: float = 1.0
    is_logarithm: bool = False  # transformers stores the logarithm of the negated value.
    # The head size, if rows are permuted for RoPE: llama.cpp pairs neighbours, transformers a head's two halves.
    head_rows: int = 1
    row_order: tuple[int, ...] = ()  # The caller applies this, since `to_gguf` sees only a block of rows.
    column_order: tuple[int, ...] = ()

    def to_gguf(self, rows: torch.Tensor) -> torch.Tensor:
        if self.head_rows > 1:
            rows = rows.unflatten(0, (-1, 2, self.head_rows // 2)).transpose(1, 2).flatten(0, 2)
        if self.column_order:
            rows = rows[:, list(self.column_order)]
        if self.is_logarithm:
            return -rows.float().exp()
        return (rows.float() + self.shift) * self.factor if self.shift or self.factor != 1 else rows

    def from_gguf(self, rows: torch.Tensor) -> torch.Tensor:
        if self.head_rows > 1:
            rows = rows.unflatten(0, (-1, self.head_rows // 2, 2)).transpose(1, 2).flatten(0, 2)
        if self.column_order:
            rows = rows[:, torch.tensor(self.column_order).argsort()]
        if self.is_logarithm:
            return (-rows).log()
        return rows / self.factor - self.shift if self.shift or self.factor != 1 else rows


class Forms:
    """The form of each of a text model's tensors, by the model's own name for it."""

    def __init__(self, config: Any, skeleton: Skeleton) -> None:
        self._architecture, self._text = GGUF_ARCHITECTURES[config.model_type], config.get_text_config()
        self._skeleton, self.prefix = skeleton, skeleton.stack_name.removesuffix("layers")
        self._head = skeleton.embedding_and_head_names[1]
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        self._table = gguf.get_tensor_name_map(kind, self._text.num_hidden_layers)

    def of(self, name: str) -> Form:
        if name == self._head:
            return Form("output.weight")
        layer, within = self._skeleton.place_in_stack(name) or (None, "")
        found = self._table.get_name(f"model.{name.removeprefix(self.prefix)}", try_suffixes=(".weight", ".bias"))
        found = f"blk.{layer}.{_NAMES[within]}" if within in _NAMES else found
        if found is None:
            raise _no_place(name)
        found += "" if found.endswith((".weight", ".bias", ".scale", ".ssm_a")) else ".weight"
        return _form(found, self._architecture, self._text)

    def of_experts(self, name: str) -> list[Form]:
        """Return the forms of a layer's stacked expert weight. A fused gate and up projection gives two."""
        layer, within = self._skeleton.place_in_stack(name) or (None, "")
        return [Form(f"blk.{layer}.{short}.weight") for short in _OF_EXPERTS[within.rpartition(".")[2]]]


def forms_of(config: Any, keys: Iterable[str]) -> dict[Form, list[str]]:
    """Map each text-model tensor's form to its checkpoint keys: a single key, or one for each expert in order."""
    skeleton = Skeleton(config, torch.float32)
    placement, forms = skeleton.place(keys), Forms(config, skeleton)
    if joined := [name for name in placement.joined if name.startswith(forms.prefix)]:
        raise _no_place(joined[0])
    result = {forms.of(name): [key] for name, key in placement.keys.items() if name.startswith(forms.prefix)}
    for name, experts in placement.stacked.items():
        result |= zip(forms.of_experts(name), map(list, zip(*experts, strict=True)), strict=True)
    embedding, head = skeleton.embedding_and_head_names
    if skeleton.module.get_parameter(head) is not skeleton.module.get_parameter(embedding):
        if config.model_type == "gemma2":
            raise InputError(
                "Here the head differs from the embedding, and llama.cpp has one table for both in Gemma 2. "
                "Export a merged model instead."
            )
        result[forms.of(head)] = [placement.keys[head]]
    return result


def _no_place(name: str) -> InputError:
    return InputError(f"llama.cpp has no place for this model's {name}. Export a merged model instead.")


def _form(name: str, architecture: str, config: Any) -> Form:
    if architecture == "llama":
        return Form(name, head_rows=head_size(config) if ".attn_q." in name or ".attn_k." in name else 1)
    if architecture in LAYERS_OF_27B:
        return _of_gemma(name, architecture, config)
    return _of_qwen35(name, config) if architecture.startswith("qwen35") else Form(name)


def _of_gemma(name: str, architecture: str, config: Any) -> Form:
    """Return a Gemma tensor's form.

    A GGUF cannot state the attention scale, so any difference from what llama.cpp assumes is folded into the queries.
    """
    sizes = (config.num_hidden_layers, config.hidden_size, config.num_attention_heads, head_size(config))
    assumed = assumed_query_scalar(architecture, *sizes)
    scales_queries = (".attn_q_norm." if architecture == "gemma3" else ".attn_q.") in name
    factor = math.sqrt(assumed / config.query_pre_attn_scalar) if scales_queries else 1.0
    return Form(name, shift=float(name.endswith("norm.weight")), factor=factor)


def _of_qwen35(name: str, config: Any) -> Form:
    """Return a Qwen3.5 tensor's form.

    In linear attention, transformers groups the value heads by key head, while llama.cpp interleaves them.
    """
    part = name.split(".")[2] if name.startswith("blk.") else name
    form = Form(name, shift=float(name.endswith("norm.weight") and part != "ssm_norm"), is_logarithm=part == "ssm_a")
    num_keys, num_values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = torch.arange(num_values).view(num_keys, -1).T.flatten().tolist()
    size, before = config.linear_value_head_dim, 2 * num_keys * config.linear_key_head_dim
    values = tuple(head * size + place for head in heads for place in range(size))
    if part in ("attn_qkv", "ssm_conv1d"):
        return replace(form, row_order=(*range(before), *(before + place for place in values)))
    if part in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return replace(form, row_order=tuple(heads))
    return replace(form, row_order=values * (part == "attn_gate"), column_order=values * (part == "ssm_out"))
