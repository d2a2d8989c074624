"""Each of a config's keys is written into a GGUF, known to be harmless, or refused."""

import dataclasses
import inspect
import json
import re

import gguf
import pytest
import transformers

from lowmem_ui import api
from lowmem_ui.models.gguf import families
from lowmem_ui.models.gguf.families import FAMILIES, gguf_obstacle
from lowmem_ui.models.gguf.header import BrokenFile, Header
from lowmem_ui.worker.export import gguf_file
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.gguf import hyperparameters
from lowmem_ui.worker.model.skeleton import Skeleton
from tests.exports.test_gguf import FACTORS, GEMMA3, LLAMA3, LONG, OLMO3, ROPE, distance_in_llama_cpp
from tests.support.exports import export, foreign_adapter, our_adapter, vision_model
from tests.support.models import LARGE_GEMMA4, save_model, tiny_config
from tests.support.programs import needs_llama_cpp
from tests.support.runs import write_data

TEXT_FAMILIES = [name for name, family in FAMILIES.items() if not family.text_families]
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}


def rope(parameters, **changes):
    return {"rope_parameters": {**parameters, **changes}}


def yarn(**changes):
    return rope({**ROPE, "rope_type": "yarn", "factor": 8.0}, **changes)


def of_full_layers(settings):
    return rope(GEMMA3, full_attention=settings["rope_parameters"])


def adapter_on(folder, family, changes):
    base = save_model(folder / "base", family, vocabulary="qwen", **changes)
    return foreign_adapter(base, folder / "adapter", target_modules=["o_proj"])


def checked_gguf(folder):
    result = export(folder / "adapter", folder / "out", to="gguf", gguf_type="f16", check=True)
    return result, next((folder / "out").glob("*.gguf"))


STATED = {
    "attention_factor": ("qwen3", yarn(attention_factor=1.7)),
    "betas": ("llama", yarn(beta_fast=2.0, beta_slow=0.1)),
    "mscale": ("qwen2", yarn(mscale=3.0, mscale_all_dim=0.5)),
    "truncate": ("mistral", {**yarn(truncate=False), "sliding_window": None}),
    "yarn on llama": ("llama", yarn(attention_factor=0.6)),
    "yarn with no factor": ("qwen3", yarn(factor=None)),
    "yarn on experts": ("qwen3_moe", yarn(attention_factor=1.7)),
    "yarn on qwen3.5": ("qwen3_5_text", yarn(attention_factor=1.7, partial_rotary_factor=0.5)),
    "yarn on gemma2": ("gemma2", yarn(attention_factor=1.7)),
    "yarn on gemma3": ("gemma3_text", of_full_layers(yarn())),
    "linear on llama": ("llama", rope(LINEAR)),
    "linear on qwen2": ("qwen2", rope(LINEAR)),
    "linear on gemma2": ("gemma2", rope(LINEAR)),
    "dynamic": ("llama", rope(LINEAR, rope_type="dynamic")),
    "llama 3": ("llama", rope(LLAMA3)),
    "longrope on llama": ("llama", rope(LONG, factor=8.0)),
    "phi4 mini": (
        "phi3",
        {
            **rope(LONG, partial_rotary_factor=0.75, long_factor=FACTORS[:6], short_factor=[1.0] * 6),
            "original_max_position_embeddings": 32,
        },
    ),
    "mrope_section": ("qwen3_5_text", rope(LINEAR, partial_rotary_factor=0.5, mrope_section=[6, 1, 1])),
    "biases": ("llama", {"mlp_bias": True, "attention_bias": True, "hidden_act": "swish"}),
    "no caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "another spelling of gelu": ("gemma2", {"hidden_activation": "gelu_new"}),
    "gemma3 with caps": ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    "gemma4 with no cap": ("gemma4_text", {**LARGE_GEMMA4, "final_logit_softcapping": None}),
    "ministral": ("ministral", {"head_dim": 16, "sliding_window": 200}),
    "yarn on smollm3": ("smollm3", yarn(attention_factor=1.7)),
    "betas on ministral3": ("ministral3", yarn(beta_fast=2.0, beta_slow=0.1, llama_4_scaling_beta=0.5)),
    "scaled yarn on ministral3": ("ministral3", yarn(llama_4_scaling_beta=0.5)),
    "scaled yarn on olmo3": ("olmo3", rope(OLMO3, full_attention=yarn(attention_factor=1.7)["rope_parameters"])),
    "another period on olmo3": ("olmo3", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
    "another period on gpt-oss": ("gpt_oss", {"layer_types": ["sliding_attention"] * 2 + ["full_attention"]}),
    "llama 3 on granite": ("granite", rope(LLAMA3)),
    "biases on granite moe": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
    "tied qwen2 moe": ("qwen2_moe", {"tie_word_embeddings": True, "qkv_bias": False}),
    "whole heads on glm4": ("glm4", {**rope(LINEAR, partial_rotary_factor=1.0), "attention_bias": False}),
    "groups of experts": (
        "glm4_moe",
        {"n_routed_experts": 8, "n_group": 2, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "unread by llama": ("llama", {"partial_rotary_factor": 0.5, "rope_interleaved": True, "unsloth_fixed": True}),
    "unread by qwen2": ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "attention_bias": True}),
    "unread by gemma2": ("gemma2", {"hidden_act": "relu"}),
    "unread by qwen3.5": ("qwen3_5_moe_text", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
}
_QUICK = ("attention_factor", "betas")


@needs_llama_cpp
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in _QUICK)) for case in STATED]
)
def test_llama_cpp_and_the_check_both_find_the_model_that_the_config_describes(case, tmp_path):
    tuned = adapter_on(tmp_path, *STATED[case])
    result, path = checked_gguf(tmp_path)
    assert distance_in_llama_cpp(path, tuned) < 0.01
    assert result["check"]["verdict"] == "same", result["check"]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act = gelu"),
        ("phi3", {"hidden_act": "relu"}, "hidden_act = relu"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("gemma2", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma2", {"layer_types": ["full_attention"] * 3}, "no sliding layer"),
        ("gemma2", {"layer_types": ["sliding_attention"] * 3}, "no full layer"),
        ("gemma2", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", rope(GEMMA3, sliding_attention=LINEAR), "linear in its sliding layers"),
        ("gemma3_text", of_full_layers(yarn(attention_factor=2.0)), "attention_factor"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", yarn(beta_fast=2.0), "beta_fast"),
        ("olmo3", rope(GEMMA3), "rope_theta = 300.0 in its sliding layers"),
        ("olmoe", {}, "num_key_value_heads"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", rope(LLAMA3), "rope_type = llama3"),
        ("qwen2", yarn(truncate=False), "truncate"),
        ("qwen3", yarn(beta_fast=2.0), "beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_text", yarn(beta_slow=0.1), "beta_slow"),
        ("qwen3_5_text", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_by_name(family, changes, named):
    config = tiny_config(family, **changes)
    stated = json.loads(config.to_json_string())
    assert named in gguf_obstacle(stated)
    if family.endswith("_text"):
        assert named in gguf_obstacle({"model_type": family.removesuffix("_text"), "text_config": stated})
    with pytest.raises(api.InputError, match=named):
        hyperparameters.require_statable(config)


def test_the_refusal_comes_before_training_also_for_an_older_config(tmp_path):
    base = save_model(tmp_path / "base", "qwen2")
    config = json.loads((base / "config.json").read_bytes())
    del config["rope_parameters"]
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4}
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (warning,) = api.plan(base, write_data(tmp_path / "data.json"))["warnings"]
    assert "beta_fast = 4" in warning


_OLDER = {
    "phi3": {
        "rope_scaling": {"type": "su", "long_factor": FACTORS, "short_factor": [1.0] * 8},
        "original_max_position_embeddings": 32,
        "sliding_window": 262144,
        "attention_bias": False,
    },
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 300.0},
    "qwen2": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "llama": {"rope_scaling": None, "is_llama_config": True, "pretraining_tp": 2, "unsloth_version": "2025.1"},
}


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", _OLDER)
def test_a_config_in_the_older_form_that_most_models_are_published_in_is_exported(family, tmp_path):
    base = save_model(tmp_path / "base", family, vocabulary="qwen")
    config = json.loads((base / "config.json").read_bytes()) | {"rope_theta": 500.0, **_OLDER[family]}
    del config["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tuned = foreign_adapter(base, tmp_path / "adapter")
    result, path = checked_gguf(tmp_path)
    assert distance_in_llama_cpp(path, tuned) < 0.01
    assert result["check"]["verdict"] == "same"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_the_text_model_of_one_that_also_sees_is_found_in_the_header(family, tmp_path_factory, tmp_path):
    our_adapter(vision_model(family, tmp_path_factory), tmp_path / "adapter")
    assert checked_gguf(tmp_path)[0]["check"]["verdict"] == "same"


@pytest.mark.parametrize("family", families.GGUF_ARCHITECTURES)
def test_a_familys_usual_config_is_accepted(family):
    config = transformers.AutoConfig.for_model(family, **({"norm_topk_prob": True} if family == "qwen3_moe" else {}))
    assert gguf_obstacle(json.loads(config.to_json_string())) is None
    hyperparameters.require_statable(config)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_key_that_the_installed_transformers_declares_or_reads_is_accounted_for(family):
    config = tiny_config(family, **({"head_dim": 16} if family == "ministral" else {}))
    model = Skeleton(config, None).module
    kinds = {type(module) for module in model.modules() if type(module).__module__ == type(model).__module__}
    source = "".join(map(inspect.getsource, kinds))
    read = set(re.findall(r"""config(?:\.|, ")([a-z]\w+)\b(?!\()""", source)) - {"kv_sharing_modes"}  # A property.
    assert "hidden_size" in read
    assert read <= FAMILIES[family].config_keys
    assert not hyperparameters.unknown_keys(config)


def test_a_key_that_a_newer_transformers_adds_is_refused_unless_it_has_its_default(monkeypatch):
    rules = tuple(rule for rule in FAMILIES["llama"].rules if "mlp_bias" not in rule.config_keys)
    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(FAMILIES["llama"], rules=rules))
    hyperparameters.require_statable(tiny_config("llama"))
    with pytest.raises(api.InputError, match="mlp_bias = True"):
        hyperparameters.require_statable(tiny_config("llama", mlp_bias=True))


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("mistral", {}, 8),
        ("mistral", {"sliding_window": 256}, None),
        ("mixtral", {"sliding_window": 8}, 8),
        ("smollm3", {"sliding_window": 8}, None),
        ("smollm3", {"sliding_window": 8, "use_sliding_window": True}, 8),
        ("phi3", {"sliding_window": 8}, 8),
        ("qwen2", WINDOW, 8),
        ("qwen2", {**WINDOW, "max_window_layers": 3}, None),
        ("qwen3", WINDOW, 8),
        ("qwen3_moe", WINDOW, 8),
        ("gemma2", {}, None),
    ],
)
def test_the_windows_that_llama_cpp_ignores_are_known(family, changes, window):
    assert FAMILIES[family].ignored_window(tiny_config(family, **changes).to_dict()) == window


@pytest.mark.parametrize(("window", "is_same"), [(250, True), pytest.param(8, False, marks=pytest.mark.slow)])
def test_an_ignored_window_cuts_the_context_and_the_check_tells_if_examples_are_longer(window, is_same, tmp_path):
    adapter_on(tmp_path, "qwen2", {**WINDOW, "sliding_window": window})
    result, path = checked_gguf(tmp_path)
    assert gguf.GGUFReader(path).fields["qwen2.context_length"].contents() == window
    assert any(f"a context of {window} tokens" in note for note in result["notes"])
    assert result["check"]["text"].startswith("Checked") == is_same


def test_gpt_oss_as_published_is_exported_with_a_note_on_its_rope(tmp_path):
    adapter_on(tmp_path, "gpt_oss", {"rope_parameters": None, "max_position_embeddings": 131072, "head_dim": 64})
    result, _ = checked_gguf(tmp_path)
    assert any("rounds this family's RoPE" in note for note in result["notes"])
    assert result["check"]["verdict"] == "same", result["check"]


@pytest.mark.parametrize(
    ("family", "changes", "dropped"),
    [
        ("llama", rope(LINEAR), "rope.scaling.factor"),
        ("llama", {}, "layer_norm_rms_epsilon"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("llama", {}, "head_count_kv"),
                ("llama", rope(LINEAR), "rope.freq_base"),
                ("qwen3", yarn(attention_factor=1.7), "rope.scaling.attn_factor"),
                ("gemma2", {}, "sliding_window"),
                ("gemma3_text", rope(GEMMA3), "rope.freq_base_swa"),
            ]
        ),
    ],
)
def test_a_key_that_was_dropped_from_the_header_gives_a_bad_verdict(family, changes, dropped, tmp_path, monkeypatch):
    add = gguf.GGUFWriter.add_key_value

    def add_others(writer, key, *value, **options):
        if not key.endswith(f".{dropped}"):
            add(writer, key, *value, **options)

    monkeypatch.setattr(gguf.GGUFWriter, "add_key_value", add_others)
    adapter_on(tmp_path, family, changes)
    check = checked_gguf(tmp_path)[0]["check"]
    assert check["verdict"] in ("weakened", "lost")
    assert "Rounding" not in check["text"]


def test_a_tensor_that_the_header_misplaces_gives_a_bad_verdict(tmp_path, monkeypatch):
    real = gguf_file.header_piece

    def with_two_names_swapped(writer):
        (header,) = real(writer).chunks()
        header = header.replace(b"0.attn_k.", b"\0" * 9 + b"!").replace(b"0.attn_v.", b"0.attn_k.")
        return Piece.of(header.replace(b"\0" * 9 + b"!", b"0.attn_v."))

    monkeypatch.setattr(gguf_file, "header_piece", with_two_names_swapped)
    adapter_on(tmp_path, "llama", {})
    result, path = checked_gguf(tmp_path)
    assert result["check"]["verdict"] == "lost"
    theirs = {each.name: (each.data_offset, each.n_bytes) for each in gguf.GGUFReader(path).tensors}
    assert {name: (each.offset, each.num_bytes) for name, each in Header.of(path).tensors.items()} == theirs
    path.with_name("cut").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BrokenFile, match="shorter"):
        Header.of(path.with_name("cut"))
