"""What is exported as safetensors is what was trained, as stock transformers and PEFT judge it."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowmem_ui.errors import InputError
from lowmem_ui.hardware.devices.cpu import Cpu
from lowmem_ui.hardware.devices.cuda import Cuda
from lowmem_ui.models.base import find_base
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.export import pipe
from lowmem_ui.worker.weights import files
from tests.support import stock
from tests.support.exports import export, foreign_adapter, load, logits, our_adapter
from tests.support.models import FAMILIES, VOCAB_SIZE


@pytest.fixture(autouse=True)
def several_blocks_a_matrix(monkeypatch):
    monkeypatch.setattr(Cpu, "export_block_weights", 1500)
    monkeypatch.setattr(Cuda, "export_block_weights", 3000)


@pytest.mark.parametrize("quant", ["none", "nf4", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_merged_logits_equal_those_of_the_trained_weights_with_the_adapter(family, quant, tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(family), tmp_path / "adapter", quant)
    expected = logits(stock.load_tuned(tiny_model(family), adapter, quant))
    assert stock.distance(logits(load(export(adapter, tmp_path / "out"))), expected) < 1e-4
    assert stock.distance(logits(stock.load_base(tiny_model(family), quant)), expected) > 0.05


def test_a_merge_keeps_the_float_type_and_the_tokenizer_and_shards_on_request(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(dtype=torch.bfloat16), tmp_path / "base")
    (base / "tokenizer.model").write_bytes(b"pieces")
    adapter = our_adapter(base, tmp_path / "adapter", "nf4")
    shutil.rmtree(find_base(str(base)).quantised_folder("nf4"))  # A cleared cache is not needed, and is not made again.
    model = load(export(adapter, tmp_path / "out", shard_size="60kB"))
    assert not find_base(str(base)).quantised_folder("nf4").exists()
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 3
    assert {tensor.dtype for shard in shards for tensor in load_file(shard).values()} == {torch.bfloat16}
    assert stock.distance(logits(model.float()), logits(stock.load_tuned(base, adapter, "nf4"))) < 0.02
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_base_that_came_quantised_merges_into_plain_floats(family, bits, tiny_model, tmp_path):
    original = tiny_model(family, intermediate_size=128)
    options = transformers.BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(original, quantization_config=options, device_map="cpu").save_pretrained(tmp_path / "base")
    adapter = our_adapter(tmp_path / "base", tmp_path / "adapter")
    expected = logits(stock.load_tuned(original, adapter, "nf4" if bits == "load_in_4bit" else "int8"))
    assert stock.distance(logits(load(export(adapter, tmp_path / "out"))), expected) < 0.01
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_bytes())


def test_keys_without_the_models_prefix_are_trained_and_merged(tiny_model, tmp_path):
    """As in the published GPT-2."""
    base = shutil.copytree(tiny_model("gpt2"), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({key.removeprefix("transformer."): value for key, value in tensors.items()}, base / "model.safetensors")
    adapter = our_adapter(base, tmp_path / "adapter")
    assert (
        stock.distance(logits(load(export(adapter, tmp_path / "out"))), logits(stock.load_tuned(base, adapter))) < 1e-4
    )


def add_tokens(base):
    base.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)


Q, BOTH = ["q_proj"], ["embed_tokens", "lm_head"]
# qwen2 and gpt2 tie the head to the embedding, and have biases. gpt2's layers are transposed.
OPTIONS = {
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("qwen2", {"use_dora": True}),
    "patterns": ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2, "up_proj": 8}, "alpha_pattern": {"v_proj": 40}}),
    "some layers": ("llama", {"target_modules": Q, "layers_to_transform": [1]}),
    "saved modules": ("llama", {"modules_to_save": [*BOTH, "input_layernorm"]}),
    "saved biases": ("gpt2", {"bias": "all"}),
    "lora bias": ("qwen2", {"target_modules": Q, "lora_bias": True, "bias": "all"}),
    "transposed dora": ("gpt2", {"use_dora": True}),
    "transposed and not": ("gpt2", {"target_modules": ["c_proj", "wpe", "lm_head"]}),
    "embedding": ("llama", {"target_modules": BOTH}),
    "embedding dora": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "scaled embedding": ("gemma3_text", {"target_modules": ["embed_tokens"]}),
    "tied, embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "tied, head": ("qwen2", {"target_modules": ["lm_head"]}),
    "tied, both": ("qwen2", {"target_modules": BOTH}),
    "tied, kept so": ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tied, saved and kept so": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {"trainable_token_indices": [5, 300]}),
    "tied tokens": ("qwen2", {"trainable_token_indices": {"embed_tokens": [5, 300]}}),
    "added tokens": ("llama", {"before": add_tokens}),
    "tied, added tokens": ("qwen2", {"before": add_tokens, "modules_to_save": BOTH}),
}


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.sampled
def test_every_option_of_peft_merges_as_peft_runs_it_and_passes_the_check(case, tiny_model, tmp_path):
    family, options = OPTIONS[case]
    expected = logits(foreign_adapter(tiny_model(family), tmp_path / "adapter", **options))
    result = export(tmp_path / "adapter", tmp_path / "out", check=True)
    assert stock.distance(logits(load(tmp_path / "out")), expected) < 1e-4
    assert stock.distance(logits(stock.load_base(tiny_model(family))), expected[..., :VOCAB_SIZE]) > 0.01
    assert result["check"]["verdict"] == "same"
    assert result["check"]["effect_kept"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("to", ["adapter", "merged"])
def test_strength_scales_the_adapter(to, tiny_model, tmp_path):
    tuned = foreign_adapter(tiny_model(), tmp_path / "adapter", alpha_pattern={"v_proj": 40})
    for module in tuned.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(0.5)
    assert export(tmp_path / "adapter", tmp_path / "out", to=to, strength=0.5, check=True)["check"]["verdict"] == "same"
    ours = load(tmp_path / "out") if to == "merged" else stock.load_tuned(tiny_model(), tmp_path / "out")
    assert stock.distance(logits(ours), logits(tuned)) < 1e-4


def test_strength_zero_is_the_base_whatever_the_adapter_holds(tiny_model, tmp_path):
    foreign_adapter(tiny_model(), tmp_path / "adapter", use_dora=True, modules_to_save=["lm_head", "norm"])
    result = export(tmp_path / "adapter", tmp_path / "out", strength=0, check=True)
    assert stock.distance(logits(load(tmp_path / "out")), logits(stock.load_base(tiny_model()))) < 1e-6
    assert result["check"]["verdict"] == "unchecked"
    with pytest.raises(InputError, match="cannot scale"):
        export(tmp_path / "adapter", tmp_path / "scaled", to="adapter", strength=0.5)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("to", ["nf4", "int8"])
def test_a_quantised_export_is_what_transformers_makes_of_the_merged_model(family, to, tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(family, intermediate_size=128), tmp_path / "adapter")
    ours = load(export(adapter, tmp_path / "out", to=to, shard_size="40kB"), device_map="cpu")
    bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if to == "nf4" else {"load_in_8bit": True}
    options = {"quantization_config": transformers.BitsAndBytesConfig(**bits), "device_map": "cpu"}
    theirs = load(export(adapter, tmp_path / "merged"), **options)
    assert stock.distance(logits(ours), logits(theirs)) < (1e-5 if to == "nf4" else 0.05)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (own.float() - other.float()).abs().max() <= (own.dtype == torch.int8)  # Theirs went through fp16.
    assert {weight.dtype for weight in ours.parameters()} == {torch.float32, torch.uint8 if to == "nf4" else torch.int8}


def test_a_qlora_adapter_may_go_into_the_original_weights_and_the_difference_is_shown(tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(), tmp_path / "adapter", "nf4")
    check = export(adapter, tmp_path / "out", merge_into="original", check=True)["check"]
    assert stock.distance(logits(load(tmp_path / "out")), logits(stock.load_tuned(tiny_model(), adapter))) < 1e-4
    assert "other weights than it was trained against" in check["text"]
    assert check["agreement"] < 0.95


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_another_tools_qlora_adapter_goes_into_the_quantised_weights_on_request(family, quant, tiny_model, tmp_path):
    base = tiny_model(family, num_hidden_layers=2)  # One that no test has left a quantised cache of.
    foreign_adapter(base, tmp_path / "adapter")
    ours = load(export(tmp_path / "adapter", tmp_path / "out", merge_into=quant))
    assert stock.distance(logits(ours), logits(stock.load_tuned(base, tmp_path / "adapter", quant))) < 1e-4


def change_config(**changes):
    return lambda config, tensors: config.update(changes)


KEY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("to", ["adapter", "merged"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (change_config(init_lora_weights="pissa"), "init_lora_weights = pissa"),
        (change_config(layer_replication=[[0, 2]]), "layer_replication"),
        (change_config(alora_invocation_tokens=[5, 6]), "alora_invocation_tokens"),
        (change_config(use_qalora=True, trained_by="someone"), "use_qalora"),
        (change_config(peft_type="IA3"), "peft_type = IA3"),
        (change_config(use_dora=True), "are incomplete"),
        (change_config(r=16), "do not match"),
        (lambda config, tensors: tensors.pop(f"{KEY}.lora_B.weight"), "are incomplete"),
        (lambda config, tensors: tensors.update({f"{KEY}.lora_E": torch.ones(4)}), "q_proj.lora_E, which .* no place"),
        (lambda config, tensors: tensors.update({f"{KEY}.lora_B.bias": torch.ones(64)}), "q_proj.bias, which"),
        (lambda config, tensors: tensors.clear(), "holds no tensors"),
    ],
)
def test_an_adapter_that_cannot_be_merged_rightly_is_refused(spoil, message, to, tiny_model, tmp_path):
    foreign_adapter(tiny_model(), adapter := tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    tensors = {key: value.clone() for key, value in load_file(adapter / "adapter_model.safetensors").items()}
    spoil(config, tensors)
    (adapter / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=message):
        export(adapter, tmp_path / "out", to=to)
    assert list(tmp_path.iterdir()) == [adapter]


def test_an_adapter_of_another_model_is_refused(tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(), tmp_path / "adapter")
    with pytest.raises(InputError, match="trained on another model"):
        export(adapter, tmp_path / "out", base=str(tiny_model(intermediate_size=128)))


def test_a_merge_holds_only_a_few_blocks_whatever_the_size_of_a_tensor(tiny_model, tmp_path, monkeypatch):
    adapter, sizes, real = our_adapter(tiny_model(vocab_size=2000), tmp_path / "adapter"), [], files.read_into
    monkeypatch.setattr(files, "read_into", lambda buffer, *rest: (sizes.append(len(buffer)), real(buffer, *rest)))
    export(adapter, tmp_path / "out")
    assert max(sizes) <= 4 * 1500 < 2000 * 64 * 4 < sum(sizes)
    blocks = iter(range(999))
    next(pipe.Pipe(Device(), print).map(lambda block, _: block, blocks))
    assert next(blocks) < 20


def test_the_check_scales_an_embeddings_lora_by_the_strength_too(tiny_model, tmp_path):
    foreign_adapter(tiny_model(), tmp_path / "adapter", target_modules=["embed_tokens", "q_proj"])
    assert export(tmp_path / "adapter", tmp_path / "out", strength=0.5, check=True)["check"]["verdict"] == "same"
