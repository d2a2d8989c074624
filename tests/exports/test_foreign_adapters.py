"""Other tools' adapters: with keys of their own in the config, and with other names for a vision model's layers."""

import dataclasses
import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowmem_ui.errors import InputError
from lowmem_ui.runs.changes import unknown_options
from lowmem_ui.runs.chat_requests import Question
from lowmem_ui.runs.origin import Origin
from lowmem_ui.runs.trained import find_trained
from lowmem_ui.settings.schema import Budget
from lowmem_ui.worker.chat import Chat
from lowmem_ui.worker.device import Device
from tests.support import stock
from tests.support.exports import export, foreign_adapter, logits, run_card, vision_model

# What the text layers, the head and the vision tower are called, by the age and the kind of the adapter.
NAMINGS = {
    "current": ("model.language_model.", "lm_head", "model.vision_tower."),
    "older": ("language_model.model.", "language_model.lm_head", "vision_tower.vision_model."),
    "text only": ("model.", "lm_head", None),
}
FAMILIES = ["llava", "gemma3", "mistral3", "qwen3_5"]


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def answers(adapter):
    replies, hello = [], [{"role": "user", "content": "Hi"}]
    request = {"messages": hello, "max_tokens": 8, "temperature": 0, "with_base": True, "strength": 1}
    chat = Chat(find_trained(adapter), Device(), Budget(), replies.append)
    chat.answer(Question(**request), replies.append)
    return chat._loaded._model.module, replies[-1].value["texts"]


@pytest.mark.parametrize("to", ["adapter", "merged"])
def test_an_unknown_key_in_the_config_gives_a_note(to, tiny_model, tmp_path):
    foreign_adapter(tiny_model(), adapter := tmp_path / "adapter")
    edit_config(adapter, trained_by="someone", newer_option=None)
    result = export(adapter, tmp_path / "out", to=to, check=True)
    assert result["check"]["verdict"] == "same"
    assert [note for note in result["notes"] if "trained_by" in note and "newer_option" not in note]


@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_chat_and_further_training_accept_an_unknown_key(tiny_model, tmp_path):
    tuned = foreign_adapter(tiny_model(), adapter := tmp_path / "adapter")
    edit_config(adapter, trained_by="someone")
    assert Origin.of(adapter, None).shape["rank"] == 4
    assert stock.distance(logits(answers(adapter)[0]), logits(tuned)) < 0.03


def test_every_option_of_the_installed_peft_is_known_to_be_harmless_implemented_or_refused():
    assert not unknown_options({field.name: True for field in dataclasses.fields(peft.LoraConfig)})


def adapter_named(naming, base, folder, **options):
    """Trained by PEFT on the whole model, and saved under the names that another release or class would give."""
    text, head, tower = NAMINGS[naming]
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, attn_implementation="eager")
    targets = r".*language_model.*\.(up|down|q|o)_proj" + r"|.*vis.*\.0\..*(q_proj|qkv)" * bool(tower)
    patterns = {"rank_pattern": {"model.language_model.layers.0.mlp.up_proj": 2}, "alpha_pattern": {"down_proj": 30}}
    torch.manual_seed(2)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **patterns, **options)).eval()
    for weight in tuned.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=False)

    def renamed(name):
        name = re.sub(r"model\.vision_tower\.(?=encoder)", tower or "", name.replace("lm_head", head))
        return name.replace("model.language_model.", text) if "lm_head" not in name else name

    path, prefix = folder / "adapter_model.safetensors", "base_model.model."
    save_file({prefix + renamed(key.removeprefix(prefix)): each.clone() for key, each in load_file(path).items()}, path)
    saved = [renamed(name) for name in options.get("modules_to_save", [])] or None
    ranks = {renamed(name): rank for name, rank in patterns["rank_pattern"].items()}
    targets = targets.replace(".*language_model", text)
    edit_config(folder, rank_pattern=ranks, target_modules=targets, modules_to_save=saved)
    return tuned


def cases(*quick):
    pairs = [(family, naming) for family in FAMILIES for naming in NAMINGS]
    return [pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in quick)) for pair in pairs]


@pytest.mark.parametrize(("family", "naming"), cases(("llava", "older")))
@pytest.mark.parametrize("to", ["adapter", "merged"])
def test_a_vision_models_adapter_is_exported_and_checked_under_any_naming(
    family, naming, to, tmp_path_factory, tmp_path
):
    tuned = adapter_named(naming, vision_model(family, tmp_path_factory), tmp_path / "adapter")
    check = export(tmp_path / "adapter", tmp_path / "out", to=to, check=True)["check"]
    assert (check["verdict"], check["effect_kept"]) == ("same", pytest.approx(1, abs=1e-3))
    loaded = run_card(tmp_path / "out")
    assert stock.distance(logits(loaded), logits(tuned)) < 1e-3
    with tuned.disable_adapter():
        assert stock.distance(logits(loaded), logits(tuned)) > 0.02
    if to == "merged":  # Also what the adapter changed in the vision tower.
        loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
        assert stock.distance(loaded.state_dict(), tuned.merge_and_unload().state_dict()) < 1e-6
    else:
        assert len(peft.get_peft_model_state_dict(loaded)) == len(peft.get_peft_model_state_dict(tuned))


@pytest.mark.slow
@pytest.mark.parametrize("naming", ["older", "text only"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("to", ["adapter", "merged"])
def test_modules_that_were_saved_whole_are_renamed_too(family, naming, to, tmp_path_factory, tmp_path):
    base, saved = vision_model(family, tmp_path_factory), ["lm_head", "model.language_model.norm"]
    tuned = adapter_named(naming, base, tmp_path / "adapter", modules_to_save=saved)
    assert export(tmp_path / "adapter", tmp_path / "out", to=to, check=True)["check"]["verdict"] == "same"
    assert stock.distance(logits(run_card(tmp_path / "out")), logits(tuned)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("naming", ["older", "text only"])
@pytest.mark.parametrize(
    ("family", "to"),
    [*((family, to) for family in FAMILIES for to in ("nf4", "int8")), ("gemma3", "gguf"), ("qwen3_5", "gguf")],
)
def test_quantised_exports_of_a_renamed_adapter_are_checked(family, to, naming, tmp_path_factory, tmp_path):
    adapter_named(naming, vision_model(family, tmp_path_factory), tmp_path / "adapter")
    check = export(tmp_path / "adapter", tmp_path / "out", to=to, check=True)["check"]
    assert check["agreement"] > (0.3 if to == "nf4" else 0.85)
    assert to == "nf4" or check["effect_kept"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("family", "naming"), cases(("gemma3", "text only")))
def test_chat_loads_all_of_a_renamed_adapter(family, naming, tmp_path_factory, tmp_path):
    tuned = adapter_named(naming, vision_model(family, tmp_path_factory), tmp_path / "adapter")
    ours = logits(answers(tmp_path / "adapter")[0])
    distance = stock.distance(ours, logits(tuned))
    with tuned.disable_adapter():
        assert distance < 0.3 * stock.distance(ours, logits(tuned))


@pytest.mark.parametrize(
    ("rename", "message"), [(("model.layers", "model.blocks"), "no place"), (("model.layers", "layers"), "twice")]
)
def test_names_that_fit_nothing_or_one_tensor_twice_are_refused(rename, message, tiny_model, tmp_path):
    foreign_adapter(tiny_model(), adapter := tmp_path / "adapter")
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: each.clone() for key, each in tensors.items() for name in (key, key.replace(*rename))}, path)
    with pytest.raises(InputError, match=message):
        export(adapter, tmp_path / "out")
    with pytest.raises(InputError, match=message):
        answers(adapter)
