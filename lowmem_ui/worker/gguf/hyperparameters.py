"""Writes a model's config as GGUF metadata."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import gguf
import torch
from transformers import PreTrainedConfig

from lowmem_ui.errors import InputError
from lowmem_ui.models.gguf import families
from lowmem_ui.models.gguf.families import layer_period, unusual_ramp, yarn_scale
from lowmem_ui.worker import compat

_NO_SOFT_CAP = 1e4
_NO_ROTATION = 1e30  # llama.cpp divides each frequency by its factor.


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def unknown_keys(config: Any) -> set[str]:
    """Return the text config's keys that `families` does not list, such as those added by a newer transformers."""
    declared, of_all = ({field.name for field in dataclasses.fields(each)} for each in (config, PreTrainedConfig))
    return declared - of_all - families.WRITTEN - families.FIXED - families.HARMLESS


def require_statable(config: Any) -> None:
    """Raise InputError if the config has a setting that a GGUF cannot express."""
    text = config.get_text_config()
    unusual = [key for key in sorted(unknown_keys(text)) if getattr(text, key) != getattr(type(text), key, None)]
    settings = [*families.unstatable_keys(config.to_dict()), *(f"{key} = {getattr(text, key)}" for key in unusual)]
    if refusal := families.refusal(settings):
        raise InputError(refusal)


def describe(writer: Any, whole_config: Any, on_note: Callable[[str], None]) -> dict[str, torch.Tensor]:
    """Add the text model's config to a GGUFWriter. Returns the tensors that RoPE needs, which no checkpoint has."""
    config = whole_config.get_text_config()
    if window := families.ignored_window(config.to_dict()):
        on_note(
            f"llama.cpp ignores this model's sliding window, so the GGUF states a context of {window} tokens, not "
            f"{config.max_position_embeddings}. Up to there it is the same model. For more, export --to merged."
        )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(window or config.max_position_embeddings)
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
        # transformers does not soft-cap the logits of a multimodal Gemma 3.
        _gemma(writer, config, config.final_logit_softcapping if config is whole_config else None)
    if writer.arch.startswith("qwen35"):
        _linear_attention(writer, config)
    if writer.arch.endswith("moe"):
        _experts(writer, config)
    return _rope(writer, config)


def _gemma(writer: Any, config: Any, final_cap: float | None) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(layer_period(config.layer_types))
    if writer.arch == "gemma3":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    else:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_SOFT_CAP)
    if final_cap or writer.arch == "gemma2":
        writer.add_final_logit_softcapping(final_cap or _NO_SOFT_CAP)


def _gemma4(writer: Any, config: Any) -> dict[str, torch.Tensor]:
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    num_own = len(layers) - config.num_kv_shared_layers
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
    for ending, rope, layer in (("", full, slides.index(False)), ("_swa", window, slides.index(True))):
        for name in ("key_length", "value_length", "rope_dimension_count"):
            getattr(writer, f"add_{name}{ending}")(layers[layer].head_dim)
        getattr(writer, f"add_rope_freq_base{ending}")(rope["rope_theta"])
    num_pairs = layers[slides.index(False)].head_dim // 2
    is_rotated = torch.arange(num_pairs) < int(num_pairs * full.get("partial_rotary_factor", 1))
    return {"rope_freqs.weight": torch.where(is_rotated, 1.0, _NO_ROTATION)}


def _linear_attention(writer: Any, config: Any) -> None:
    writer.add_full_attention_interval(layer_period(config.layer_types))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    # Text has the same position on all three axes, so `mrope_section` changes nothing in transformers. llama.cpp would
    # leave a pair of dimensions unrotated unless the sections share all pairs among the axes in turn.
    num_pairs = _rotated_size(writer.arch, config) // 2
    writer.add_rope_dimension_sections([*(len(range(axis, num_pairs, 3)) for axis in range(3)), 0])


def _experts(writer: Any, config: Any) -> None:
    writer.add_expert_count(config.num_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if writer.arch == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def _rope(writer: Any, config: Any) -> dict[str, torch.Tensor]:
    layer_type = "full_attention" if writer.arch == "gemma3" else None
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, size = rope["rope_type"], _rotated_size(writer.arch, config)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(size)
    if kind in ("default", "dynamic"):
        return {}
    frequencies, scale = compat.rope_frequencies(kind, config, layer_type)
    if kind == "llama3" or (kind == "yarn" and unusual_ramp(rope)):
        if scale != 1:
            writer.add_rope_scaling_attn_factors(scale)
        return {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(0, size, 2) / size) / frequencies}
    if writer.arch != "phi3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
    if kind == "linear":
        writer.add_rope_scaling_factor(rope["factor"])
        return {}
    writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(scale)
        return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
    factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
    writer.add_rope_scaling_factor(factor)
    if not math.isclose(scale, yarn_scale(factor)):  # llama.cpp multiplies this by YaRN's usual scale.
        writer.add_rope_scaling_attn_factors(scale / yarn_scale(factor))
    return {}


def _rotated_size(architecture: str, config: Any) -> int:
    """Return how many of a head's dimensions RoPE rotates.

    Outside the families named here, transformers rotates the whole head, whatever the config says.
    """
    is_partial = architecture in ("phi3", "qwen35", "qwen35moe")
    return int(head_size(config) * (config.rope_parameters.get("partial_rotary_factor", 1) if is_partial else 1))
