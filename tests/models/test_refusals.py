"""A model quantised in a way that cannot be trained is refused with the name of its original."""

import json

import pytest

from lowmem_ui.errors import InputError
from lowmem_ui.models.base import find_base
from tests.support.commands import lowmem
from tests.support.hub import COMMIT, Hub
from tests.support.published import compressed
from tests.support.runs import write_data

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
MLX = {"group_size": 64, "bits": 4}


def model_folder(folder, config, files=None):
    folder.mkdir()
    for name, text in {"config.json": json.dumps(config), "model.safetensors": "", **(files or {})}.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def refusal(folder, config, files=None):
    with pytest.raises(InputError, match="which cannot be trained") as raised:
        find_base(str(model_folder(folder, config, files)))
    return str(raised.value).removeprefix(str(folder))


@pytest.mark.parametrize(
    ("config", "files", "method"),
    [
        (AWQ, {}, "AWQ"),
        ({"text_config": AWQ}, {}, "AWQ"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "EXL2"),
        ({}, {"quantize_config.json": "{}"}, "GPTQ"),
        ({"quantization": MLX}, {}, "MLX"),
        ({"quantization": MLX, "quantization_config": MLX}, {}, "MLX"),
        ({"quantization": MLX, "quantization_config": {"quant_method": "mxfp4"}}, {}, "MLX"),
        ({"quantization_config": MLX}, {}, "a method that its config.json does not name"),
        ({"quantization_config": "4bit"}, {}, "a method that its config.json does not name"),
        ({"quantization_config": compressed(type="int")}, {}, "compressed-tensors"),
        ({"quantization_config": compressed(num_bits=4)}, {}, "compressed-tensors"),
        ({"quantization_config": compressed(symmetric=False)}, {}, "compressed-tensors"),
        ({"quantization_config": compressed() | {"transform_config": {"config_groups": {}}}}, {}, "compressed-tensors"),
    ],
)
def test_the_method_is_named(config, files, method, tmp_path):
    assert refusal(tmp_path / "model", config, files).startswith(f" is quantised with {method}")


@pytest.mark.parametrize(
    ("name", "card", "path", "advice"),
    [
        ("Tiny-AWQ", "base_model: maker/Real", "maker/Other", "model card names maker/Real as"),
        ("Tiny-AWQ", "base_model:\n- maker/Real", None, "model card names maker/Real as"),
        ("Tiny-AWQ", "base_model: [a/One, b/Two]", "maker/Real", "config.json names maker/Real as"),
        ("Tiny-AWQ", "base_model: [", "maker/Real", "config.json names maker/Real as"),
        ("Tiny-8B-AWQ", "base_model: maker/Tiny-8B-GPTQ", "/models/tiny", "probably called Tiny-8B."),
        ("Qwen2.5-7B-Instruct-GPTQ-Int4", "", None, "probably called Qwen2.5-7B-Instruct."),
        ("Llama-3.2-1B-Instruct-4bit", "", None, "probably called Llama-3.2-1B-Instruct."),
        ("Tiny-4.0bpw-h6-exl2", "", None, "probably called Tiny."),
        ("Tiny", "", "maker/Tiny", "Choose the original model,"),
    ],
)
def test_the_original_is_named_from_the_best_source(name, card, path, advice, tmp_path):
    files = {"README.md": f"---\n{card}\n---\n# Tiny\n"} if card else {}
    assert advice in refusal(tmp_path / name, AWQ | {"_name_or_path": path}, files)


@pytest.mark.slow
def test_the_hubs_card_data_names_the_original_and_no_weights_are_fetched(tmp_path):
    files = [{"rfilename": "config.json"}, {"rfilename": "model.safetensors"}]
    info = {"id": "someone/tiny-AWQ", "sha": COMMIT, "siblings": files, "cardData": {"base_model": "maker/Real"}}
    with Hub().serving() as hub:
        hub.models[info["id"]] = model_folder(tmp_path / "model", AWQ)
        hub.interfere = lambda method, path: (200, json.dumps(info).encode()) if "/api/models/" in path else None
        client = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
        result = lowmem("plan", "--model", info["id"], "--data", write_data(tmp_path / "d.json"), env=client, expect=2)
    assert "names maker/Real as the original" in result.stderr
    assert {name for name, _, _ in hub.sent} == {"config.json"}
