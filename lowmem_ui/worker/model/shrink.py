"""A tiny copy of a model's architecture.

Only widths shrink. The layers all stay, since which of them slide, share keys or hold experts is part of what is
checked; and so does the size of a head, on which position encodings depend.
"""

import contextlib
from typing import Any

import torch

from lowmem_ui.worker.model.skeleton import Skeleton

VOCAB_SIZE = 192
WINDOW = 8
_MOST_WEIGHTS = 60_000_000
_HIDDEN = ("hidden_size", "n_embd", "d_model")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "attention_heads", "decoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
# The most that a setting may be, by how its name ends.
_CAPS = {
    ("intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"): 48,
    ("vocab_size", "vocab_size_per_layer_input"): VOCAB_SIZE,
    ("sliding_window", "window_size", "attention_chunk_size"): WINDOW,
    ("original_max_position_embeddings",): 2 * WINDOW + 2,
    ("max_position_embeddings", "n_positions"): 256,
    ("hidden_size_per_layer_input",): 16,
    ("num_experts", "num_local_experts", "n_routed_experts"): 8,
    ("num_experts_per_tok",): 2,
    ("logit_softcapping",): 2.0,
}


def tiny_config(config: Any) -> Any:
    # Most families let the hidden size differ from that of all heads together, which makes a far smaller copy.
    with contextlib.suppress(Exception):
        return _checked(config, narrow=True)
    return _checked(config, narrow=False)


def _checked(config: Any, *, narrow: bool) -> Any:
    tiny = type(config).from_dict(_shrunk(config.to_dict(), narrow))
    if sum(weight.numel() for weight in Skeleton(tiny, torch.float32).module.parameters()) > _MOST_WEIGHTS:
        raise ValueError("no copy small enough could be made")
    return tiny


def _shrunk(settings: dict[str, Any], narrow: bool) -> dict[str, Any]:
    result = {name: _shrunk_value(name, value, narrow) for name, value in settings.items()}
    hidden, heads = (
        next((name for name in names if isinstance(settings.get(name), int)), None) for names in (_HIDDEN, _HEADS)
    )
    if hidden and heads:
        result[heads] = 2
        result[hidden] = 64 if narrow and settings.get("head_dim") else 2 * (settings[hidden] // settings[heads])
        for name in _KEY_HEADS:
            if isinstance(settings.get(name), int):
                result[name] = 2 if settings[name] == settings[heads] else 1
        if settings.get("word_embed_proj_dim") == settings[hidden]:
            result["word_embed_proj_dim"] = result[hidden]
    return result


def _shrunk_value(name: Any, value: Any, narrow: bool) -> Any:
    if isinstance(value, dict):
        return _shrunk(value, narrow)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if name == "pad_token_id":
        return 0
    return min([value, *(cap for endings, cap in _CAPS.items() if str(name).endswith(endings))])
