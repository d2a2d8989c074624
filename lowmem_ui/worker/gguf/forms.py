"""The name and the form that llama.cpp wants for each of a model's tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import gguf
import torch

from lowmem_ui.errors import InputError
from lowmem_ui.models.gguf.families import FAMILIES
from lowmem_ui.models.gguf.layer_rules import GemmaScale, LinearAttention
from lowmem_ui.models.gguf.rules import head_size
from lowmem_ui.worker.model.skeleton import Skeleton

# A layer's stacked experts, by the end of transformers' name.
_OF_EXPERTS = {
    "gate_up_proj": "ffn_gate_up_exps.weight",
    "gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "down_proj": "ffn_down_exps.weight",
    "down_proj_bias": "ffn_down_exps.bias",
}


@dataclass(frozen=True)
class Cut:
    """How a GGUF's tensor is taken from a checkpoint's whole stack of experts."""

    shape: tuple[int, ...]  # Of one expert in transformers.
    half: int | None  # The gate is 0 and the up projection 1.
    is_turned: bool  # As `Family.turns_experts`.

    def of(self, rows: torch.Tensor) -> torch.Tensor:
        """Cut the rows of one or more whole experts. The result has a dimension for the experts."""
        stack = rows.reshape(-1, *self.shape)
        stack = stack.transpose(1, -1) if self.is_turned else stack
        if self.half is None:
            return stack
        return stack[:, self.half :: 2] if self.is_turned else stack.chunk(2, 1)[self.half]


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
    cut: Cut | None = None  # Only for writing. Reading assembles the stack instead.

    @property
    def needs_fp32(self) -> bool:
        """Whether llama.cpp takes it only in fp32, even if it has two dimensions."""
        return self.name.endswith((".bias", ".shortconv.conv.weight"))

    def shape_in_gguf(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.cut:
            return tuple(self.cut.of(torch.empty(shape, device="meta")).shape)
        return shape[::2] if ".ssm_conv1d." in self.name or ".shortconv.conv." in self.name else shape

    def to_gguf(self, rows: torch.Tensor) -> torch.Tensor:
        if self.cut:
            return self.cut.of(rows).flatten(0, -2).contiguous()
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
        self.family, self._text = FAMILIES[config.model_type], config.get_text_config()
        self._skeleton, self.prefix = skeleton, skeleton.stack_name.removesuffix("layers")
        self._head = skeleton.embedding_and_head_names[1]
        kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.family.architecture)
        self._table = gguf.get_tensor_name_map(kind, self._text.num_hidden_layers)

    def of(self, name: str) -> Form:
        if name == self._head:
            return Form("output.weight")
        layer, within = self._skeleton.place_in_stack(name) or (None, "")
        short = self.family.names.get(within) or _OF_EXPERTS.get(within.partition("experts.")[2])
        found = f"blk.{layer}.{short}" if short else self._listed(name)
        if found is None:
            raise _no_place(name)
        found += "" if found.endswith((".weight", ".bias", ".scale", ".ssm_a")) else ".weight"
        return self._form(found)

    def of_experts(self, name: str) -> list[Form]:
        """Return the forms of a layer's experts, one expert at a time. A fused gate and up projection gives two."""
        fused = self.of(name).name
        return [Form(fused.replace("gate_up", part)) for part in ("gate", "up")[: 1 + ("gate_up" in fused)]]

    def of_whole(self, name: str) -> list[Form]:
        """Return the forms in which to write a tensor that a checkpoint holds under one key.

        A stack of experts gives two, unless llama.cpp takes this family's gate and up projection fused.
        """
        form, is_turned = self.of(name), self.family.turns_experts
        is_split = "gate_up_exps" in form.name and not self._listed(name)
        if not is_split and not (is_turned and "_exps." in form.name):
            return [form]
        shape = tuple(self._skeleton.module.get_parameter(name).shape[1:])
        parts = enumerate(self.of_experts(name))
        return [replace(part, cut=Cut(shape, half if is_split else None, is_turned)) for half, part in parts]

    def _listed(self, name: str) -> str | None:
        """Return the name that the gguf package's table has for a tensor."""
        plain = f"model.{name.removeprefix(self.prefix)}"
        return self._table.get_name(plain, try_suffixes=(".weight", ".bias"))  # type: ignore[no-any-return]

    def _form(self, name: str) -> Form:
        family, config = self.family, self._text
        part = name.split(".")[2] if name.startswith("blk.") else name
        form = Form(name, shift=float(family.shifts_norms and name.endswith("norm.weight") and part != "ssm_norm"))
        if family.rope.is_permuted and part in ("attn_q", "attn_k"):
            return replace(form, head_rows=head_size(config))
        if (scale := family.rule(GemmaScale)) and part == scale.folded_into:
            sizes = (config.num_hidden_layers, config.hidden_size, config.num_attention_heads, head_size(config))
            return replace(form, factor=math.sqrt(scale.assumed(*sizes) / config.query_pre_attn_scalar))
        return _of_linear_attention(form, part, config) if family.rule(LinearAttention) else form


def forms_of(config: Any, keys: Iterable[str]) -> dict[Form, list[str]]:
    """Map each text-model tensor's form to its checkpoint keys: a single key, or one for each expert in order."""
    skeleton = Skeleton(config, torch.float32)
    placement, forms = skeleton.place(keys), Forms(config, skeleton)
    if joined := [name for name in placement.joined if name.startswith(forms.prefix)]:
        raise _no_place(joined[0])
    own = {name: key for name, key in placement.keys.items() if name.startswith(forms.prefix)}
    result = {form: [key] for name, key in own.items() for form in forms.of_whole(name)}
    for name, experts in placement.stacked.items():
        result |= zip(forms.of_experts(name), map(list, zip(*experts, strict=True)), strict=True)
    embedding, head = skeleton.embedding_and_head_names
    is_tied = skeleton.module.get_parameter(head) is skeleton.module.get_parameter(embedding)
    if not is_tied and forms.family.head == "tied":
        raise InputError(
            "Here the head differs from the embedding, and llama.cpp has one table for both in Gemma 2. "
            "Export a merged model instead."
        )
    if not is_tied or forms.family.head == "required":
        result[forms.of(head)] = [placement.keys[head]]
    return result


def _no_place(name: str) -> InputError:
    return InputError(f"llama.cpp has no place for this model's {name}. Export a merged model instead.")


def _of_linear_attention(form: Form, part: str, config: Any) -> Form:
    """Return a Qwen3.5 tensor's form.

    In linear attention, transformers groups the value heads by key head, while llama.cpp interleaves them.
    """
    num_keys, num_values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = torch.arange(num_values).view(num_keys, -1).T.flatten().tolist()
    size, before = config.linear_value_head_dim, 2 * num_keys * config.linear_key_head_dim
    values = tuple(head * size + place for head in heads for place in range(size))
    if part in ("attn_qkv", "ssm_conv1d"):
        return replace(form, row_order=(*range(before), *(before + place for place in values)))
    if part in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return replace(form, row_order=tuple(heads), is_logarithm=part == "ssm_a")
    return replace(form, row_order=values * (part == "attn_gate"), column_order=values * (part == "ssm_out"))
