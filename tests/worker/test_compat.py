"""What worker/compat.py and the weight formats rely on. A failure here names the internal that a library has moved."""

import peft
import pytest
import torch
import transformers
from transformers.integrations import sdpa_attention

from lowmem_ui.models.formats import bnb_4bit, bnb_int8
from lowmem_ui.worker import compat
from lowmem_ui.worker.model.packing import allow_packing
from tests.support.models import tiny_config

IDS = torch.arange(6).view(1, 6)


def model_of(family="llama", **options):
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **options), attn_implementation="sdpa")


def test_torch_makes_a_subclass_without_storage_whose_hooks_can_be_turned_off():
    class Hollow(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "caught")
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    hollow = compat.tensor_without_storage(Hollow, (2**20, 2**20), dtype=torch.float32)
    assert hollow.dim() == "caught"
    with compat.as_plain_tensors():
        assert hollow.dim() == 2


def test_torch_walks_nested_values_by_a_type_or_a_condition():
    nested = (1, {"key": ("text", 2)})
    assert compat.tree_leaves(nested) == [1, "text", 2]
    assert compat.tree_map_only(int, str, nested) == ("1", {"key": ("text", "2")})
    assert compat.tree_map_only(lambda each: each == 2, str, nested) == (1, {"key": ("text", "2")})


def test_a_torch_module_computes_with_any_tensor_in_a_parameters_place():
    linear, flat = torch.nn.Linear(2, 1, bias=False), torch.ones(2, requires_grad=True)
    compat.set_tensor(linear, "weight", flat.view(1, 2))
    linear(torch.tensor([3.0, 4.0])).backward()
    assert compat.is_parameter(linear, "weight")
    assert flat.grad.tolist() == [3, 4]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_torch_has_onednns_linear_operator():
    left, right = torch.randn(5, 7), torch.randn(7, 3)
    torch.testing.assert_close(compat.quicker_product(left, right), left @ right)


@pytest.mark.parametrize("allowed", [True, False])
def test_transformers_looks_up_use_gqa_in_sdpa_and_repeat_kv_at_each_call(allowed, monkeypatch):
    def attention(query, key, *others, real=torch.nn.functional.scaled_dot_product_attention, **options):
        keys.append(key)
        return real(query, key, *others, **options)

    keys, model = [], model_of(num_key_value_heads=1)
    compat._stock_attention_helpers()
    for name in ("use_gqa_in_sdpa", "repeat_kv"):
        monkeypatch.setattr(sdpa_attention, name, getattr(sdpa_attention, name))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    compat.allow_shared_key_heads(allowed, with_masks=True)
    model(IDS)
    assert keys[0].shape[1] == (1 if allowed else model.config.num_attention_heads)
    assert keys[0].stride(1) != 0


def test_transformers_looks_attention_up_by_name_and_hands_it_a_layers_keywords():
    def wrap(stock):
        return lambda *arguments, mark, **options: (marks.append(mark), stock(*arguments, **options))[1]

    marks, model = [], model_of()
    compat.wrap_attention(wrap)
    try:
        model(IDS, mark="ours")
    finally:
        allow_packing()
    assert marks == ["ours"] * model.config.num_hidden_layers


def test_transformers_rope_init_functions_give_the_models_own_frequencies():
    model = model_of(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0})
    frequencies, scale = compat.rope_frequencies("linear", model.config, None)
    assert torch.equal(frequencies, model.model.rotary_emb.inv_freq)
    assert scale == 1


def test_transformers_loading_rules_say_how_experts_are_stacked():
    model = model_of("mixtral")
    rules = compat.LoadingRules(model, model.state_dict())
    name, pattern = rules.target_of("model.layers.0.block_sparse_moe.experts.1.w3.weight")
    assert name == "model.layers.0.mlp.experts.gate_up_proj"
    assert rules.conversion_with(pattern).operations == [("MergeModulelist", 0), ("Concatenate", 1)]
    assert rules.target_of("model.norm.weight") == ("model.norm.weight", None)
    assert sorted(["a.10.b", "a.9.b"], key=rules.natural_order) == ["a.9.b", "a.10.b"]


@pytest.mark.parametrize("use_rslora", [False, True])
def test_a_peft_lora_module_is_its_frozen_part_plus_b_a_dropout_times_a_scale(use_rslora):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, use_rslora=use_rslora)
    model = peft.get_peft_model(model_of(), config)
    lora = next(compat.lora_modules(model))
    compat.set_lora_dropout(lora, torch.nn.Tanh())
    full_scale = compat.lora_parts(lora)[-1]
    compat.set_strength(model, "default", 0.5)
    frozen, dropout, a, b, scale = compat.lora_parts(lora)
    inputs = torch.randn(3, a.in_features)
    torch.testing.assert_close(lora(inputs), frozen(inputs) + scale * b(a(inputs.tanh())))
    assert (type(dropout), scale) == (torch.nn.Tanh, full_scale / 2)
    compat.initialise_lora(lora)
    assert a.weight.any()
    assert not b.weight.any()


def test_peft_saves_trained_token_rows_under_the_key_that_we_load_them_by():
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices={"model.embed_tokens": [1]})
    saved = peft.get_peft_model_state_dict(peft.get_peft_model(model_of(), config), save_embedding_layers=False)
    assert f"base_model.model.{compat.new_rows_key('model.embed_tokens')}" in saved


def test_bitsandbytes_decodes_some_rows_of_a_matrix_as_it_does_the_whole():
    from bitsandbytes import functional

    matrix = torch.randn(4, 64)
    codes, state = functional.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    description = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": (4, 64)}
    (rows,) = bnb_4bit.decode(description, {"weight": codes, "absmax": state.absmax}, [(1, 3)])
    assert torch.equal(rows, functional.dequantize_4bit(codes, state)[1:3])
    codes, scales, _ = functional.int8_vectorwise_quant(matrix)
    (rows,) = bnb_int8.decode({"weight": codes, "scales": scales}, [(1, 3)])
    torch.testing.assert_close(rows, functional.int8_vectorwise_dequant(codes, scales)[1:3])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_under_a_name_of_ours_a_model_makes_no_mask_and_has_its_eager_attention_beside_it(family):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family), attn_implementation="eager").eval()
    expected, masks = model(IDS[:, :1]).logits, []

    def attention(module, query, key, value, attention_mask=None, **options):
        masks.append(attention_mask)
        return compat.eager_attention_of(module)(module, query, key, value, None, **options)

    with compat.attending_by(attention, model.config):
        assert torch.equal(model(IDS[:, :1]).logits, expected)
        model(IDS)
    assert masks == [None] * 2 * len(model.model.layers)
    assert compat.has_eager_attention(model.config)


def test_a_cache_keeps_recurrent_states_as_attributes_of_its_layers():
    model = model_of("lfm2")
    cache = transformers.DynamicCache(config=model.config)
    assert compat.state_bytes(cache) < model.config.hidden_size
    model.model.layers[0].conv(torch.ones(1, 4, model.config.hidden_size), past_key_values=cache)
    assert compat.state_bytes(cache) >= 4 * model.config.hidden_size


def test_peft_keeps_each_adapters_matrices_and_a_live_table_of_their_scales():
    model = peft.get_peft_model(model_of(), peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]), "mine")
    frozen, matrices, scales = compat.lora_adapters(next(iter(compat.lora_modules(model))))
    compat.set_strength(model, "mine", 0.5)
    assert [each.weight.shape for each in matrices["mine"]] == [(2, frozen.in_features), (frozen.out_features, 2)]
    assert scales == {"mine": 1.5}


def test_bitsandbytes_multiplies_by_packed_weights_as_by_decoded_ones():
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.randn(64, 128), quant_type="nf4")
    rows, described = torch.randn(1, 128), {"shape": [64, 128], "blocksize": 64, "quant_type": "nf4"}
    product = bnb_4bit.multiply(described, rows, {"weight": packed, "absmax": state.absmax})
    assert torch.allclose(product, rows @ functional.dequantize_4bit(packed, state).T, atol=0.2)
