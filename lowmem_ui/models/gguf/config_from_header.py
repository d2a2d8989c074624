"""Builds the transformers config of the model that llama.cpp would build from a GGUF's header.

It takes nothing from the base model and reads only the keys that llama.cpp reads. So if an export omits a setting, the
export's check sees a different model.
"""

from typing import Any

from transformers import AutoConfig

from lowmem_ui.models.gguf.families import GGUF_ARCHITECTURES, assumed_query_scalar, yarn_scale
from lowmem_ui.models.gguf.header import BrokenFile, Header

# transformers' family for each architecture. Among several, a text-only one is preferred, then the shortest name.
_FAMILIES = {
    GGUF_ARCHITECTURES[family]: family
    for family in sorted(GGUF_ARCHITECTURES, key=lambda family: (family.endswith("_text"), -len(family)))
}
_USUAL_THETA = 10_000.0

_Settings = dict[str, Any]


def config_of(header: Header) -> Any:
    architecture, num_heads = header.architecture, header["attention.head_count"]
    if architecture not in _FAMILIES:
        raise BrokenFile("its header names no known architecture")
    settings = {
        "vocab_size": header.values.get("tokenizer.ggml.tokens"),
        "num_hidden_layers": header["block_count"],
        "max_position_embeddings": header["context_length"],
        "hidden_size": header["embedding_length"],
        "intermediate_size": header["feed_forward_length"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": header.get("attention.head_count_kv", num_heads),
        "head_dim": header.get("attention.key_length", header["embedding_length"] // num_heads),
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if not settings["vocab_size"]:
        raise BrokenFile("its header lacks the tokens")
    settings["rope_parameters"] = _rope(header, settings["head_dim"])
    if architecture == "llama":
        settings["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
        settings["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    if architecture == "phi3":
        settings["original_max_position_embeddings"] = _original_context(header)
    if architecture in ("gemma2", "gemma3"):
        settings |= _gemma(header, settings)
    if architecture == "gemma4":
        settings |= _gemma4(header, settings)
    if architecture.startswith("qwen35"):
        settings |= _linear_attention(header)
    if architecture.endswith("moe"):
        settings |= _experts(header)
    return AutoConfig.for_model(_FAMILIES[architecture], **settings)


def _layer_types(header: Header, period: int, other: str) -> list[str]:
    return [other if (layer + 1) % period else "full_attention" for layer in range(header["block_count"])]


def _with_windows(header: Header, rope: _Settings) -> _Settings:
    theta = header.get("rope.freq_base_swa", _USUAL_THETA)
    return {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": theta}}


def _gemma(header: Header, common: _Settings) -> _Settings:
    is_second = header.architecture == "gemma2"
    window = header.get("attention.sliding_window", 4096 if is_second else None)
    period = header.get("attention.sliding_window_pattern", 2 if is_second else 6) if window else 1
    sizes = (common[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
    return {
        "sliding_window": window or header["context_length"],
        "layer_types": _layer_types(header, period, "sliding_attention"),
        "query_pre_attn_scalar": assumed_query_scalar(header.architecture, *sizes),
        "attn_logit_softcapping": header.get("attn_logit_softcapping", 50.0) if is_second else None,
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0 if is_second else None),
        "rope_parameters": common["rope_parameters"] if is_second else _with_windows(header, common["rope_parameters"]),
    }


def _gemma4(header: Header, common: _Settings) -> _Settings:
    slides, widths = header["attention.sliding_window_pattern"], header["feed_forward_length"]
    key_heads = header["attention.head_count_kv"]
    sizes = [header["attention.key_length_swa" if each else "attention.key_length"] for each in slides]
    factors = header.floats("rope_freqs.weight")
    rope = {"rope_type": "proportional", "rope_theta": header.get("rope.freq_base", _USUAL_THETA)}
    rope["partial_rotary_factor"] = factors.count(1.0) / len(factors)
    first = slides.index(True)
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": header["attention.sliding_window"],
        "head_dim": sizes[first],
        "num_key_value_heads": key_heads[first],
        "per_layer_config": {
            layer: {"head_dim": size, "num_key_value_heads": count}
            for layer, (size, count) in enumerate(zip(sizes, key_heads, strict=True))
            if (size, count) != (sizes[first], key_heads[first])
        },
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in header.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0),
        "enable_moe_block": bool(header.get("expert_count")),
        "num_experts": header.get("expert_count"),
        "top_k_experts": header["expert_used_count"] if header.get("expert_count") else None,
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "rope_parameters": _with_windows(header, rope),
    }


def _linear_attention(header: Header) -> _Settings:
    return {
        "layer_types": _layer_types(header, header.get("full_attention_interval", 4), "linear_attention"),
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_value_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_num_value_heads": header["ssm.time_step_rank"],
    }


def _experts(header: Header) -> _Settings:
    settings = {
        "num_experts": header["expert_count"],
        "num_experts_per_tok": header["expert_used_count"],
        "moe_intermediate_size": header["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }
    if header.architecture == "qwen35moe":
        settings["shared_expert_intermediate_size"] = header["expert_shared_feed_forward_length"]
    return settings


def _original_context(header: Header) -> int:
    return int(header.get("rope.scaling.original_context_length", header["context_length"]))


def _rope(header: Header, head_size: int) -> _Settings:
    rope = {"rope_type": "default", "rope_theta": header.get("rope.freq_base", _USUAL_THETA)}
    size = header.get("rope.dimension_count", head_size)
    if header.architecture in ("phi3", "qwen35", "qwen35moe"):
        rope["partial_rotary_factor"] = size / head_size
    elif size != head_size:
        raise BrokenFile("its header has RoPE turn only a part of each head")
    kind, factor = header.get("rope.scaling.type", "linear"), header.get("rope.scaling.factor", 1.0)
    scale = header.get("rope.scaling.attn_factor", 1.0)
    stretched = {"factor": factor, "original_max_position_embeddings": _original_context(header)}
    if kind == "yarn":
        return rope | stretched | {"rope_type": "yarn", "attention_factor": scale * yarn_scale(factor)}
    if header.architecture == "phi3" or (header.architecture, kind) == ("llama", "longrope"):
        names = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
    else:
        names = dict.fromkeys(["long_factor", "short_factor"], "rope_freqs.weight")
    has_factors = header.architecture in ("llama", "phi3") and names["long_factor"] in header.tensors
    if not has_factors and scale == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    # LongRoPE is transformers' one way to state a factor for each frequency.
    for key, name in names.items():
        rope[key] = [factor * each for each in (header.floats(name) if has_factors else [1.0] * (size // 2))]
    return rope | stretched | {"rope_type": "longrope", "attention_factor": scale}
