"""Decides whether a model's config can be represented in a GGUF.

It reads a plain dict: config.json in the plan, before any training, and in the export the same with transformers'
defaults filled in. A key that transformers' code for a family never reads cannot change the model, and is ignored.
"""

import math
from collections.abc import Iterator
from typing import Any

# Maps transformers' name for each family to llama.cpp's architecture.
GGUF_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "phi3": "phi3",
}
# Each config key that a family above declares or reads is in one of the next three sets.
# These go into the header or the tensors. `unstatable_keys` reports the few values that cannot.
WRITTEN = {
    "attention_bias", "attention_k_eq_v", "attn_logit_softcapping", "enable_moe_block", "final_logit_softcapping",
    "head_dim", "hidden_size", "hidden_size_per_layer_input", "intermediate_size", "layer_types",
    "linear_conv_kernel_dim", "linear_key_head_dim", "linear_num_key_heads", "linear_num_value_heads",
    "linear_value_head_dim", "max_position_embeddings", "max_window_layers", "mlp_bias", "moe_intermediate_size",
    "num_attention_heads", "num_experts", "num_experts_per_tok", "num_hidden_layers", "num_key_value_heads",
    "num_kv_shared_layers", "num_local_experts", "original_max_position_embeddings", "per_layer_config",
    "query_pre_attn_scalar", "rms_norm_eps", "rope_parameters", "shared_expert_intermediate_size", "sliding_window",
    "tie_word_embeddings", "top_k_experts", "use_double_wide_mlp", "use_sliding_window", "vocab_size",
    "vocab_size_per_layer_input",
}  # fmt: skip
# llama.cpp has one behaviour for each of these, and any other value is refused.
FIXED = {
    "decoder_sparse_step", "hidden_act", "hidden_activation", "is_causal", "mlp_only_layers", "norm_topk_prob",
    "use_bidirectional_attention",
}  # fmt: skip
# These matter only in training, or are stated by the tokenizer.
HARMLESS = {
    "attention_dropout", "bos_token_id", "embd_pdrop", "eos_token_id", "initializer_range", "output_router_logits",
    "pad_token_id", "pretraining_tp", "resid_pdrop", "router_aux_loss_coef", "use_cache",
}  # fmt: skip
_SILU = ("silu", "swish")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
# Dynamic scaling begins only past the stated context. Only llama and phi3 take a factor for each frequency.
_USUAL_ROPE = ("default", "dynamic", "linear", "yarn")
_ROPE_KINDS = {
    "llama": (*_USUAL_ROPE, "llama3", "longrope"),
    "phi3": ("default", "longrope", "su", "yarn"),  # The last two are its older names for longrope.
    "gemma4": ("proportional",),
}
_YARN_RAMP = {"beta_fast": 32, "beta_slow": 1}
_MISTRALS_WINDOW = 4096  # transformers' default.

# Bits per weight, in the layers and in the embedding and head. The K-quants' are averages over their mixed types.
GGUF_BITS = {
    "f16": (16, 16),
    "bf16": (16, 16),
    "q8_0": (8.5, 8.5),
    "q6_k": (6.6, 6.6),
    "q5_k_m": (5.7, 6.6),
    "q4_k_m": (4.8, 6.6),
}
# llama.cpp assumes that a Gemma with this many layers is the 27B, whose attention is scaled differently.
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}

_Config = dict[str, Any]


def text_part(config: _Config) -> _Config:
    """Return the text model's config. For a multimodal model, transformers builds that from `text_config` alone."""
    is_composite = config.get("model_type") in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
    return (config.get("text_config") or {}) if is_composite else config


def gguf_obstacle(config: dict[str, Any]) -> str | None:
    """Return why a model with this config cannot be exported as a GGUF, or None if it can."""
    if config.get("model_type") in GGUF_ARCHITECTURES:
        return refusal(list(unstatable_keys(config)))
    mapped = ", ".join(family for family in GGUF_ARCHITECTURES if not family.endswith("_text"))
    return (
        f"This model's family ({config.get('model_type')}) has no GGUF mapping here. It trains, and exports for "
        f"transformers, but not for Ollama or LM Studio. These families do: {mapped}."
    )


def refusal(settings: list[str]) -> str | None:
    """Return the message that refuses a GGUF export because of these config settings, or None if there are none."""
    if not settings:
        return None
    return (
        f"This model's config has {' and '.join(settings)}, for which there is no GGUF mapping: llama.cpp would run "
        "another model. It trains, and exports for transformers (--to merged), but not for Ollama or LM Studio."
    )


def unstatable_keys(config: _Config) -> Iterator[str]:
    """Yield each config setting that a GGUF cannot represent, as text such as "key = value"."""
    family, text = config["model_type"], text_part(config)
    architecture = GGUF_ARCHITECTURES[family]
    allowed: dict[str, tuple[object, ...]] = {"is_causal": (True,)}
    if architecture.startswith("gemma"):
        allowed |= {"hidden_activation": _TANH_GELU, "use_bidirectional_attention": (False, "vision")}
    else:
        allowed["hidden_act"] = _SILU
    if architecture.startswith(("gemma", "qwen3")):
        allowed["attention_bias"] = (False,)
    if architecture == "qwen3moe":
        text = {"norm_topk_prob": False, **text}
        allowed |= {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    if architecture in ("qwen2", "phi3") and text.get("hidden_size") and text.get("num_attention_heads"):
        allowed["head_dim"] = (text["hidden_size"] // text["num_attention_heads"],)
    if architecture.startswith("qwen35") and "linear_key_head_dim" in text:
        allowed["linear_value_head_dim"] = (text["linear_key_head_dim"],)
    if architecture == "gemma4" and text.get("hidden_size_per_layer_input") and "vocab_size" in text:
        allowed["vocab_size_per_layer_input"] = (text["vocab_size"],)
    yield from (f"{key} = {text[key]}" for key, values in allowed.items() if text.get(key) not in (None, *values))
    if text is not config and "text_config" in config and config.get("is_causal") is False:
        yield "is_causal = False"
    yield from _of_layers(text, architecture)
    yield from _of_rope(text, architecture)


def layer_period(layer_types: list[str]) -> int | None:
    """Return n if exactly every nth layer has full attention, or None if the layers follow any other pattern."""
    is_full = [kind == "full_attention" for kind in layer_types]
    period = [*is_full, True].index(True) + 1
    return period if is_full == [(layer + 1) % period == 0 for layer in range(len(is_full))] else None


def _of_layers(text: _Config, architecture: str) -> Iterator[str]:
    kinds, overrides = text.get("layer_types"), text.get("per_layer_config") or {}
    may_differ = {"head_dim", "num_key_value_heads"} if architecture == "gemma4" else set()
    yield from (f"{key} in per_layer_config" for key in sorted(set().union(*overrides.values()) - may_differ))
    if not kinds:
        return
    if architecture.startswith(("gemma2", "gemma3", "qwen35")) and not layer_period(kinds):
        yield "layer_types in an irregular order"
    if architecture in ("gemma2", "gemma3") and "sliding_attention" not in kinds:
        yield "layer_types with no sliding layer"
    if architecture in ("gemma2", "gemma3") and "full_attention" not in kinds:  # llama.cpp crashes on such a model.
        yield "layer_types with no full layer"
    if architecture != "gemma4":
        return
    sizes = {int(layer): each.get("head_dim") for layer, each in overrides.items()}
    if len({(kind, sizes.get(layer) or text.get("head_dim")) for layer, kind in enumerate(kinds)}) != 2:
        yield "layer_types that are not two kinds with one head_dim each"
    num_shared = text.get("num_kv_shared_layers")
    if num_shared and kinds[:-num_shared][-2:] != ["sliding_attention", "full_attention"]:
        yield f"num_kv_shared_layers = {num_shared}"


def _of_rope(text: _Config, architecture: str) -> Iterator[str]:
    stated = text.get("rope_scaling") or text.get("rope_parameters") or {}
    is_nested = architecture in ("gemma3", "gemma4") and ("full_attention" in stated or "sliding_attention" in stated)
    rope, of_windows = (stated.get("full_attention"), stated.get("sliding_attention")) if is_nested else (stated, None)
    if of_windows and _kind(of_windows) != "default":
        yield f"rope_type = {_kind(of_windows)} in its sliding layers"
    if not rope:
        return
    if _kind(rope) not in _ROPE_KINDS.get(architecture, _USUAL_ROPE):
        yield f"rope_type = {_kind(rope)}"
    elif architecture == "gemma4" and rope.get("factor", 1) != 1:
        yield f"RoPE's factor = {rope['factor']}"
    elif _kind(rope) == "yarn" and architecture not in ("llama", "phi3"):
        yield from (f"YaRN's {key} = {rope[key]}" for key in unusual_ramp(rope))
        if architecture == "gemma3":  # llama.cpp would scale its sliding layers too.
            yield from (f"YaRN's {key} = {rope[key]}" for key in _unusual_scale(rope))


def _kind(rope: _Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def unusual_ramp(rope: _Config) -> list[str]:
    """Return the YaRN keys that blend frequencies differently from llama.cpp, which ignores them for these families."""
    keys = [key for key, usual in _YARN_RAMP.items() if (rope.get(key) or usual) != usual]
    return keys + ["truncate"] * (not rope.get("truncate", True))


def yarn_scale(factor: float) -> float:
    """Return the default factor by which YaRN multiplies queries and keys."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _unusual_scale(rope: _Config) -> list[str]:
    if (stated := rope.get("attention_factor")) is not None:
        return [] if math.isclose(stated, yarn_scale(rope.get("factor") or 1), rel_tol=1e-4) else ["attention_factor"]
    return ["mscale"] if rope.get("mscale") and rope.get("mscale_all_dim") else []


def ignored_window(config: _Config) -> int | None:
    """Return the size of a sliding window that transformers applies and llama.cpp ignores, or None.

    The two give the same results up to that many tokens.
    """
    family, window = config["model_type"], config.get("sliding_window", _MISTRALS_WINDOW)
    kinds = config.get("layer_types")
    if family == "phi3":
        window = config.get("sliding_window")
    elif family in ("qwen2", "qwen3", "qwen3_moe"):
        has_none = family != "qwen3_moe" and kinds and "sliding_attention" not in kinds
        window = window if config.get("use_sliding_window") and not has_none else None
    elif family not in ("mistral", "ministral") or (kinds and "sliding_attention" not in kinds):
        window = None
    return window if window and window < config.get("max_position_embeddings", math.inf) else None


def assumed_query_scalar(architecture: str, num_layers: int, width: int, num_heads: int, head_rows: int) -> int:
    """Return the `query_pre_attn_scalar` that llama.cpp assumes for a Gemma."""
    return width // num_heads if num_layers == LAYERS_OF_27B[architecture] else head_rows
