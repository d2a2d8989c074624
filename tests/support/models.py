"""Tiny random models and a tokenizer, made on the spot and saved as real ones are."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import vocabularies

VOCAB_SIZE = 320
CHATML = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "layer_types": _MIXED},
    "gpt2": {},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR_ATTENTION = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"]}
_NEWER = {
    "smollm3": {"num_hidden_layers": 5},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 64},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "sliding_window": 8,
        "rope_parameters": _YARN,
    },
    "granitemoe": {"num_local_experts": 4},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 8},
    "glm4": {"head_dim": 16},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32},
    "lfm2": {**_CONVOLUTIONS, "intermediate_size": 130, "block_multiple_of": 32},
    "lfm2_moe": {**_CONVOLUTIONS, **_EXPERTS, "num_dense_layers": 1},
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True, "head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_5_moe_text": {**_LINEAR_ATTENTION, **_EXPERTS, "shared_expert_intermediate_size": 32},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 8,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 3.0,
    },
}
# Gemma 4's larger models have experts in place of shared keys and inputs for each layer.
LARGE_GEMMA4 = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}


def tiny_config(family, **changes):
    sizes = copy.deepcopy({**_SIZES, **(FAMILIES | _NEWER).get(family, {}), **changes})
    if family == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    if family == "gpt2":
        sizes["n_inner"] = sizes.pop("intermediate_size")
        del sizes["num_key_value_heads"]
    return transformers.AutoConfig.for_model(family, **sizes)


def save_model(
    folder, family="llama", *, dtype=torch.float32, shard_size="1GB", template=CHATML, vocabulary=None, **changes
):
    torch.manual_seed(0)
    if vocabulary:
        changes = {"vocab_size": vocabularies.SIZE, **changes}
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():  # Norms of one and biases of zero would hide their being left out.
        for name, weight in model.state_dict().items():
            if weight.dim() == 1 or name.endswith("_proj_bias"):
                weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (vocabularies.trained_tokenizer(vocabulary, template) if vocabulary else byte_tokenizer(template)).save_pretrained(
        folder
    )
    return folder


def byte_tokenizer(template=CHATML):
    specials = ["<|bos|>", "<|end|>", "<|start|>"]
    vocab = {token: number for number, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    inner = Tokenizer(models.BPE(vocab, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|end|>", chat_template=template
    )
