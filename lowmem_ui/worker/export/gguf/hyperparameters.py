"""A model's config as a GGUF states it."""

from typing import Any

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowmem_ui.errors import InputError

_NO_SOFT_CAP = 1e4
_NO_ROTATION = 1e30  # llama.cpp divides each frequency by its factor.


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def describe(writer: Any, config: Any) -> dict[str, torch.Tensor]:
    """Add a text model's config to a GGUFWriter. Returns the tensors that RoPE needs, which no checkpoint has."""
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if writer.arch == "gemma4":
        return _gemma4(writer, config)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", None) or config.moe_intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    if writer.arch == "phi3":
        writer.add_sliding_window(config.sliding_window or 0)
    if writer.arch.startswith("gemma"):
        _gemma(writer, config)
    if writer.arch.startswith("qwen35"):
        _linear_attention(writer, config)
    if writer.arch.endswith("moe"):
        _experts(writer, config)
    return _rope(writer, config)


def _lacking(what: str) -> InputError:
    return InputError(f"llama.cpp lacks this model's {what}. Export a merged model instead.")


def _period(config: Any) -> int:
    """Every so many layers, one has full attention."""
    is_full = [kind == "full_attention" for kind in config.layer_types]
    period = [*is_full, True].index(True) + 1
    if is_full != [(layer + 1) % period == 0 for layer in range(len(is_full))]:
        raise _lacking("order of layers")
    return period


def _gemma(writer: Any, config: Any) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(_period(config))
    if writer.arch == "gemma3":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    else:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_SOFT_CAP)
    if config.final_logit_softcapping or writer.arch == "gemma2":
        writer.add_final_logit_softcapping(config.final_logit_softcapping or _NO_SOFT_CAP)


def _gemma4(writer: Any, config: Any) -> dict[str, torch.Tensor]:
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    num_own = len(layers) - config.num_kv_shared_layers
    if config.num_kv_shared_layers and slides[num_own - 2 : num_own] != [True, False]:
        raise _lacking("way of sharing keys among layers")
    wide = config.intermediate_size * (1 + config.use_double_wide_mlp)
    writer.add_feed_forward_length([config.intermediate_size] * num_own + [wide] * config.num_kv_shared_layers)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
    writer.add_final_logit_softcapping(config.final_logit_softcapping or _NO_SOFT_CAP)
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    full, window = (config.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    if (full["rope_type"], full.get("factor", 1), window["rope_type"]) != ("proportional", 1, "default"):
        raise _lacking("kind of position encoding")
    for ending, rope, layer in (("", full, slides.index(False)), ("_swa", window, slides.index(True))):
        for name in ("key_length", "value_length", "rope_dimension_count"):
            getattr(writer, f"add_{name}{ending}")(layers[layer].head_dim)
        getattr(writer, f"add_rope_freq_base{ending}")(rope["rope_theta"])
    num_pairs = layers[slides.index(False)].head_dim // 2
    is_rotated = torch.arange(num_pairs) < int(num_pairs * full["partial_rotary_factor"])
    return {"rope_freqs.weight": torch.where(is_rotated, 1.0, _NO_ROTATION)}


def _linear_attention(writer: Any, config: Any) -> None:
    writer.add_full_attention_interval(_period(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_rope_dimension_sections([*config.rope_parameters.get("mrope_section", [11, 11, 10]), 0][:4])


def _experts(writer: Any, config: Any) -> None:
    has_dense_layers = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) != 1
    if has_dense_layers or not getattr(config, "norm_topk_prob", True):
        raise _lacking("way of mixing experts")
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if writer.arch == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def _rope(writer: Any, config: Any) -> dict[str, torch.Tensor]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind, size = rope["rope_type"], int(head_size(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(size)
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](config)[0]}
    elif kind == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](config)[1])
        return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
    elif kind not in ("default", "dynamic"):  # Dynamic scaling begins only past the stated context.
        raise _lacking(f"kind of position encoding ({kind})")
    return {}
