"""What a model's config and file headers say about the memory that it needs."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lowmem_ui.errors import InputError
from lowmem_ui.plan.headers import Span
from lowmem_ui.plan.settings import Quant

_LAYER_KEY = re.compile(r"(.*?(?:^|\.))(\d+)\.(.+)")
_QUANTISED_BYTES_PER_WEIGHT = {"nf4": 0.5 + 4 / 64, "int8": 1.0}
# These activations are written out in Python, so autograd keeps their intermediate results too.
_SPELLED_OUT_ACTIVATIONS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python")


@dataclass(frozen=True)
class ModelFacts:
    """Layers are taken to be alike; the figures are those of the largest."""

    num_layers: int
    hidden_size: int
    vocab_size: int
    layer_bytes: int  # As stored, after quantisation.
    head_bytes: int
    float_type: str  # Of unquantised weights: fp32, bf16 or fp16.
    decoded_type: str | None  # What quantised weights decode to, if there are any.
    matrices: tuple[tuple[int, int], ...]  # The shapes of one layer's matrices.
    norm_width: int  # The values of a token that one layer normalises.
    num_heads: int
    attention_width: int  # The values of a token's queries.
    shared_head_width: int  # The values of a token that are saved by heads sharing their keys and values.
    eager_attention: bool
    changes_logits: bool
    spelled_out_activation: bool
    sliding_window: int | None
    rope_threshold: int | None  # Rows longer than this get other position encodings.

    @property
    def is_quantised(self) -> bool:
        return self.decoded_type is not None

    @cached_property
    def widths(self) -> list[int]:
        """Of each matrix, the side that is not the hidden size."""
        return [rows + columns - self.hidden_size for rows, columns in self.matrices]

    @cached_property
    def inner_size(self) -> int:
        """Of the feed-forward block. Some families join its gate and its input in one matrix, twice as wide."""
        widest = max(self.widths)
        return widest // 2 if self.widths.count(widest) == 1 and widest // 2 in self.widths else widest

    @cached_property
    def is_gated(self) -> bool:
        return self.inner_size < max(self.widths) or self.widths.count(self.inner_size) >= 3

    @cached_property
    def layer_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)

    @cached_property
    def largest_matrix_weights(self) -> int:
        return max(rows * columns for rows, columns in self.matrices)

    def adapter_weights(self, rank: int) -> int:
        return self.num_layers * rank * sum(rows + columns for rows, columns in self.matrices)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, **(config.get("text_config") or {})}


def context_length(config: dict[str, Any]) -> int | None:
    return _first(text_config(config), "max_position_embeddings", "n_positions", "max_seq_len")


def rope_threshold(config: dict[str, Any]) -> int | None:
    config = text_config(config)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return _first({**rope, **config}, "original_max_position_embeddings")


def stored_quantisation(config: dict[str, Any]) -> Quant | None:
    """How bitsandbytes has already quantised a checkpoint. FP4 counts as NF4, whose size it has."""
    options = config.get("quantization_config")
    return ("int8" if options.get("load_in_8bit") else "nf4") if options else None


def read_facts(config: dict[str, Any], tensors: dict[str, Span], quant: Quant) -> ModelFacts:
    layers = _layers(tensors)
    text = text_config(config)
    tables = [span for key, span in tensors.items() if len(span.shape) == 2 and not _LAYER_KEY.fullmatch(key)]
    if not layers or not tables:
        raise InputError("This model has no stack of layers and embeddings. Choose a text-generation model.")
    table = max(tables, key=lambda span: (span.shape[1] > 1, span.shape[0], -span.num_bytes))
    vocab_size, hidden_size = table.shape
    layer = max(layers, key=lambda spans: sum(span.num_bytes for span in spans.values()))
    matrices = tuple(
        _shape(key, layer, hidden_size) for key in layer if key.endswith("weight") and len(layer[key].shape) == 2
    )
    if not matrices:
        raise InputError("This model's layers have no linear weights to adapt. Choose a text-generation model.")
    stored_quant = stored_quantisation(config)
    if quant == "none" or stored_quant:
        layer_bytes = sum(span.num_bytes for key, span in layer.items() if len(span.shape) < 4)
    else:
        layer_bytes = math.ceil(sum(a * b for a, b in matrices) * _QUANTISED_BYTES_PER_WEIGHT[quant])
    num_heads = _first(text, "num_attention_heads", "n_head", "n_heads") or 8
    num_key_heads = _first(text, "num_key_value_heads") or num_heads
    head_size = _first(text, "head_dim") or hidden_size // num_heads
    norms = [span.shape[0] for key, span in layer.items() if key.endswith("weight") and len(span.shape) == 1]
    float_type = {"BF16": "bf16", "F16": "fp16"}.get(table.dtype, "fp32")
    return ModelFacts(
        num_layers=len(layers),
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        layer_bytes=layer_bytes,
        head_bytes=table.num_bytes,
        float_type=float_type,
        decoded_type={"none": None, "nf4": float_type, "int8": "fp32"}[stored_quant or quant],
        matrices=matrices,
        norm_width=sum(width if width >= hidden_size else width * num_heads for width in norms),
        num_heads=num_heads,
        attention_width=num_heads * head_size,
        shared_head_width=2 * (num_heads - num_key_heads) * head_size,
        eager_attention=bool(text.get("attn_logit_softcapping")),
        changes_logits=any(text.get(name) for name in ("final_logit_softcapping", "logit_scale", "logits_scaling")),
        spelled_out_activation=text.get("hidden_act", text.get("activation_function")) in _SPELLED_OUT_ACTIVATIONS,
        sliding_window=_first(text, "sliding_window") if text.get("use_sliding_window", True) else None,
        rope_threshold=rope_threshold(config),
    )


def layer_matrices(tensors: dict[str, Span]) -> list[str]:
    """The keys of the matrices that are quantised, and that get an adapter by default."""
    return [key for key in _stack(tensors) if key.endswith(".weight") and len(tensors[key].shape) == 2]


def stores_inputs_first(config: dict[str, Any]) -> bool:
    """Whether the layers' matrices are inputs x outputs. An adapter's own fan_in_fan_out cannot be trusted on this."""
    return config.get("model_type") in ("gpt2", "openai-gpt")


def _stack(tensors: dict[str, Span]) -> dict[str, re.Match[str]]:
    """The keys of the heaviest numbered stack. A vision tower has one too, but a lighter one."""
    matches = {key: match for key in tensors if (match := _LAYER_KEY.fullmatch(key))}
    sizes: dict[str, int] = defaultdict(int)
    for key, match in matches.items():
        sizes[match[1]] += tensors[key].num_bytes
    heaviest = max(sizes, key=sizes.__getitem__, default=None)
    return {key: match for key, match in matches.items() if match[1] == heaviest}


def _layers(tensors: dict[str, Span]) -> list[dict[str, Span]]:
    layers: dict[str, dict[str, Span]] = defaultdict(dict)
    for key, match in _stack(tensors).items():
        layers[match[2]][match[3]] = tensors[key]
    return list(layers.values())


def _shape(key: str, layer: dict[str, Span], hidden_size: int) -> tuple[int, int]:
    if f"{key}.absmax" in layer:  # A header shows 4-bit weights as one column, but one side is the hidden size.
        return layer[key].num_bytes * 2 // hidden_size, hidden_size
    rows, columns = layer[key].shape
    return rows, columns


def _first(config: dict[str, Any], *names: str) -> int | None:
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), None)
