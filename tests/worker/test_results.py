"""What is exported, and what answers in a chat, is what was trained."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import find_base
from lowmem_ui.plan.settings import Budget, Recipe
from lowmem_ui.runs.trained import Progress, find_trained
from lowmem_ui.worker import chat
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.export.merge import merge
from lowmem_ui.worker.model.frozen import Matrix
from lowmem_ui.worker.train.checkpoint import State
from tests.support import stock
from tests.support.engine import build_stepper
from tests.support.models import FAMILIES

INPUT_IDS = torch.arange(3, 43).view(2, 20)


def save_adapter(model, folder, quant="none"):
    stepper = build_stepper(model, Recipe(rank=4, alpha=8, quant=quant), Device())
    State.of(stepper.adapter, Progress(base=find_base(str(model)), quant=quant, compute="fp32"), {}).write(folder)
    return folder


def merged(adapter, out, shard_bytes=10**9):
    out.mkdir()
    merge(find_trained(adapter), out, shard_bytes, lambda message: None)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


def logits(model):
    with torch.no_grad():
        return model(INPUT_IDS).logits


@pytest.mark.parametrize("quant", ["none", "nf4", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_merged_logits_equal_those_of_the_trained_weights_with_the_adapter(family, quant, tiny_model, tmp_path):
    adapter = save_adapter(tiny_model(family), tmp_path / "adapter", quant)
    expected = logits(stock.load_tuned(tiny_model(family), adapter, quant))
    assert stock.distance(logits(merged(adapter, tmp_path / "out")), expected) < 1e-4
    assert stock.distance(logits(stock.load_base(tiny_model(family), quant)), expected) > 0.05


def test_a_merge_keeps_the_float_type_and_the_tokenizer_and_shards_on_request(tiny_model, tmp_path):
    base = tiny_model(dtype=torch.bfloat16)
    adapter = save_adapter(base, tmp_path / "adapter", "nf4")
    shutil.rmtree(find_base(str(base)).quantised_folder("nf4"))  # A cleared cache is made again.
    model = merged(adapter, tmp_path / "out", shard_bytes=60_000)
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 3
    assert {tensor.dtype for shard in shards for tensor in load_file(shard).values()} == {torch.bfloat16}
    assert stock.distance(logits(model.float()), logits(stock.load_tuned(base, adapter, "nf4"))) < 0.02
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_base_that_came_quantised_merges_into_plain_floats(family, bits, tiny_model, tmp_path):
    original = tiny_model(family, intermediate_size=128)
    options = transformers.BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(original, quantization_config=options, device_map="cpu").save_pretrained(tmp_path / "base")
    adapter = save_adapter(tmp_path / "base", tmp_path / "adapter")
    expected = logits(stock.load_tuned(original, adapter, "nf4" if bits == "load_in_4bit" else "int8"))
    assert stock.distance(logits(merged(adapter, tmp_path / "out")), expected) < 0.01
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_bytes())


def test_keys_without_the_models_prefix_are_trained_and_merged(tiny_model, tmp_path):
    """As in the published GPT-2."""
    base = shutil.copytree(tiny_model("gpt2"), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file({key.removeprefix("transformer."): value for key, value in tensors.items()}, base / "model.safetensors")
    adapter = save_adapter(base, tmp_path / "adapter")
    assert stock.distance(logits(merged(adapter, tmp_path / "out")), logits(stock.load_tuned(base, adapter))) < 1e-4


@pytest.mark.parametrize(
    "option", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}]
)
def test_an_adapter_that_cannot_be_merged_rightly_is_refused(option, tiny_model, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], **option)
    peft.get_peft_model(stock.load_base(tiny_model()), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=next(iter(option))):
        merged(tmp_path / "adapter", tmp_path / "out")


def test_an_adapter_of_another_model_is_refused(tiny_model, tmp_path):
    adapter = save_adapter(tiny_model(), tmp_path / "adapter")
    with pytest.raises(InputError, match="trained on another model"):
        merge(find_trained(adapter, str(tiny_model(intermediate_size=128))), tmp_path, 10**9, lambda message: None)


@pytest.mark.parametrize(("family", "quant"), [("llama", "nf4"), ("gemma2", "none"), ("gpt2", "none")])
def test_a_streamed_chat_gives_stock_generates_answer(family, quant, device, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Matrix, "whole", lambda self: pytest.fail("A whole weight was copied."))
    base, pieces = tiny_model(family), []
    adapter = save_adapter(base, tmp_path / "adapter", quant)
    device.best_compute = "fp32"
    chat.answer(
        find_trained(adapter), "Hi", 8, device, Budget(ram="1MB"), lambda message: pieces.append(message["text"])
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = stock.load_tuned(base, adapter, quant).generate(**inputs, max_new_tokens=8, do_sample=False)
    expected = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert "".join(pieces) == expected != ""
