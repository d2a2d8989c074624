"""GGUF exports, judged by the real llama.cpp and the real Ollama."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowmem_ui import api
from lowmem_ui.exports.ollama import add as add_to_ollama
from lowmem_ui.worker.gguf import encoding
from tests.support import programs, stock, vocabularies
from tests.support.commands import lowmem
from tests.support.exports import export, foreign_adapter, our_adapter
from tests.support.models import LARGE_GEMMA4, save_model
from tests.support.programs import needs_llama_cpp, needs_ollama
from tests.support.runs import prepare_run, work, write_data
from tests.support.templates import STYLES

TYPES = {"f16": 0.005, "bf16": 0.03, "q8_0": 0.05, "q6_k": 0.1, "q5_k_m": 0.15, "q4_k_m": 0.3}
TEXT = "The captain's ship sails at dawn, with 12 barrels of water and a parrot that will not stop talking."
ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
LLAMA3 = {**ROPE, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = [1 + step / 2 for step in range(8)]
LONG = {**ROPE, "rope_type": "longrope", "long_factor": FACTORS, "short_factor": [1.0] * 8}
GEMMA3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": {**ROPE, "rope_type": "yarn", "factor": 8.0}}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 5}),
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA3, "query_pre_attn_scalar": 40}),
    "phi3": ("phi3", {}),
    "phi3 long": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 32}),
    "qwen3 moe": ("qwen3_moe", {}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5 moe": ("qwen3_5_moe_text", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4 moe": ("gemma4_text", LARGE_GEMMA4),
}


def gguf_of(adapter, out, gguf_type="f16"):
    return next(export(adapter, out, to="gguf", gguf_type=gguf_type).glob("*.gguf"))


def distance_in_llama_cpp(path, tuned):
    ids, theirs = programs.llama_logits(path, TEXT)
    assert len(ids) > 32
    with torch.no_grad():
        return stock.distance(theirs, tuned(ids[None]).logits[0, -1])


@needs_llama_cpp
@pytest.mark.parametrize("case", MODELS)
def test_llama_cpp_predicts_as_peft_does(case, tmp_path):
    family, changes = MODELS[case]
    base = save_model(tmp_path / "base", family, vocabulary="qwen", **changes)
    targets = {"target_modules": r".*_attn\.\w*proj\w*"} if "moe" in case else {}
    tuned = foreign_adapter(base, tmp_path / "adapter", **targets)
    path = gguf_of(tmp_path / "adapter", tmp_path / "out")
    assert distance_in_llama_cpp(path, tuned) < (0.01 if "3.5" in case else 0.005)  # A recurrence adds up rounding.
    assert distance_in_llama_cpp(path, stock.load_base(base)) > 0.05


@needs_llama_cpp
@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_tables_that_were_tied_and_trained_apart_stay_apart(targets, tiny_model, tmp_path):
    tuned = foreign_adapter(tiny_model("qwen2"), tmp_path / "adapter", target_modules=targets)
    assert distance_in_llama_cpp(gguf_of(tmp_path / "adapter", tmp_path / "out"), tuned) < 0.005


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants, except in the rows of one matrix, which take the fallback types."""
    folder = tmp_path_factory.mktemp("wide")
    base = save_model(folder / "base", hidden_size=256, intermediate_size=288, initializer_range=0.04)
    return folder / "adapter", foreign_adapter(base, folder / "adapter", lora_alpha=4)


@needs_llama_cpp
@pytest.mark.parametrize("gguf_type", TYPES)
def test_llama_cpp_runs_every_type(gguf_type, wide, tmp_path):
    adapter, tuned = wide
    assert distance_in_llama_cpp(gguf_of(adapter, tmp_path / "out", gguf_type), tuned) < TYPES[gguf_type]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("source", "gguf_type"),
    [
        *((source, gguf_type) for source in ("llama", "phi3") for gguf_type in ("q4_k_m", "q5_k_m", "q6_k")),
        pytest.param("real", "q4_k_m", marks=pytest.mark.slow),  # Its mix holds Q6_K too.
    ],
)
@pytest.mark.sampled
def test_k_quants_have_llama_cpps_mix_and_its_error_within_a_hundredth(source, gguf_type, tmp_path):
    error_ratios = pytest.importorskip("scripts.benchmark_export").error_ratios
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 9 if source == "llama" else 2}
    base = "HuggingFaceTB/SmolLM2-135M-Instruct" if source == "real" else save_model(tmp_path / "base", source, **sizes)
    foreign_adapter(base, tmp_path / "adapter", lora_alpha=1)
    exact, ours = (gguf_of(tmp_path / "adapter", tmp_path / kind, kind) for kind in ("f16", gguf_type))
    programs.run("llama-quantize", exact, tmp_path / "theirs.gguf", gguf_type.upper())
    assert max(error_ratios(exact, ours, tmp_path / "theirs.gguf")) < 1.01


@given(
    kind=st.sampled_from(["Q4_K", "Q5_K", "Q6_K"]),
    scale=st.sampled_from([0, 1e-30, 1e-3, 1, 100]),
    shift=st.sampled_from([0, 5, -5]),
    spread=st.sampled_from([0, 1]),
)
def test_k_quants_take_flat_tiny_and_one_sided_blocks(kind, scale, shift, spread):
    rows = (spread * torch.randn(2, 512, generator=torch.Generator().manual_seed(0)) + shift) * scale
    kind = gguf.GGMLQuantizationType[kind]
    content = encoding.encode(rows, kind)
    assert (encoding.decode(content, kind) - rows).norm() <= 0.1 * rows.norm() + 1e-6


@needs_llama_cpp
@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_llama_cpp_gives_the_ids_of_transformers(kind, tmp_path):
    base = save_model(tmp_path / "base", vocabulary=kind, template=STYLES["qwen3" if kind == "qwen" else "gemma"])
    path = gguf_of(our_adapter(base, tmp_path / "adapter"), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    # llama.cpp's own pattern for Tekken takes a combining mark for punctuation, which docs/export.md states.
    awkward = vocabularies.AWKWARD.replace("नमस्ते ", "") if kind == "tekken" else vocabularies.AWKWARD
    assert programs.llama_tokens(path, awkward) == tokenizer.encode(awkward)
    chat = [{"role": role, "content": awkward} for role in ("user", "assistant")]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    assert programs.llama_tokens(path, text, "--no-bos") == tokenizer.encode(text, add_special_tokens=False)


@needs_llama_cpp
def test_a_tokenizer_larger_than_the_embedding_is_cut_to_it(tmp_path):
    base = save_model(tmp_path / "base", vocabulary="qwen", vocab_size=vocabularies.SIZE - 19)
    tuned = foreign_adapter(base, tmp_path / "adapter")
    assert distance_in_llama_cpp(gguf_of(tmp_path / "adapter", tmp_path / "out"), tuned) < 0.005


@pytest.mark.parametrize("case", ["llama", "qwen2", "gemma2", "gemma3", "qwen3 moe", "qwen3.5 moe", "gemma4"])
@pytest.mark.sampled
def test_a_gguf_is_read_back_by_the_check(case, tmp_path):
    family, changes = MODELS[case]
    adapter = our_adapter(save_model(tmp_path / "base", family, vocabulary="qwen", **changes), tmp_path / "adapter")
    check = export(adapter, tmp_path / "out", to="gguf", gguf_type="f16", check=True)["check"]
    assert check["verdict"] == "same"
    assert check["effect_kept"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("options", "cause"), [({"family": "gpt2"}, r"family \(gpt2\)"), ({"vocabulary": "unknown"}, "tokenizer splits")]
)
def test_a_model_with_no_gguf_mapping_is_flagged_when_it_is_chosen(options, cause, tiny_model, tmp_path):
    (warning,) = api.plan(tiny_model(**options), write_data(tmp_path / "data.json"))["warnings"]
    assert "no GGUF mapping" in warning
    with pytest.raises(api.InputError, match=cause):
        export(our_adapter(tiny_model(**options), tmp_path / "adapter"), tmp_path / "out", to="gguf")


def test_the_modelfile_names_its_gguf_relatively_and_states_the_template_and_the_stop(tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(vocabulary="llama3", template=STYLES["gemma"]), tmp_path / "a é")
    path = gguf_of(adapter, tmp_path / "My Models (new) é 模型")
    text = path.with_name("Modelfile").read_text(encoding="utf-8")
    assert text.startswith(f"FROM ./{path.name}\n")
    assert "ADAPTER" not in text
    assert all(part in text for part in ("<|start|>model\n", ".Messages", 'PARAMETER stop "<|turn|>"'))


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with programs.private_ollama(tmp_path_factory.mktemp("ollama")):
        yield


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_ollama_renders_the_prompt_that_the_template_does(style, ollama, tmp_path):
    base = save_model(tmp_path / "base", vocabulary="llama3", template=STYLES[style])
    folder = export(our_adapter(base, tmp_path / "adapter"), tmp_path / "out", to="gguf")
    name = add_to_ollama(shutil.move(folder, tmp_path / f"My Models (new) é {style}"), None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    system, *turns = (
        {"role": role, "content": content}
        for role, content in [("system", "Be brief."), ("user", "Hi {{x}}"), ("assistant", "Yo"), ("user", " Ça va?\n")]
    )
    folded = [{"role": "user", "content": "Be brief.\n\nHi {{x}}"}, *turns[1:]]
    for sent, meant in [(turns[:1],) * 2, (turns,) * 2, ([system, *turns], folded if style == "gemma" else None)]:
        expected = tokenizer.apply_chat_template(meant or sent, add_generation_prompt=True, tokenize=False)
        rendered = programs.ollama_chat(name, sent, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == expected.removeprefix("<|bos|>")  # Ollama adds it as a token.


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize(("family", "vocabulary"), [("llama", "llama3"), ("gemma3_text", "sentencepiece-unspaced")])
def test_ollama_repeats_a_memorised_answer_and_stops(family, vocabulary, ollama, tmp_path):
    sizes = (
        {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 64, "initializer_range": 0.3}
        if family != "llama"
        else {}
    )
    base = save_model(tmp_path / "base", family, vocabulary=vocabulary, template=STYLES["gemma"], **sizes)
    answers = {"Who are you?": "The captain, matey", "Where to?": "Over the sea"}
    (data := tmp_path / "data.json").write_text(json.dumps([{"q": q, "a": a} for q, a in answers.items()]), "utf-8")
    run = prepare_run(tmp_path, base, data, max_steps=80, rank=16, lr=0.005, dropout=0, eval_fraction=0)
    work(run)
    result = lowmem("export", run.path, "--to", "gguf", "--out", tmp_path / "out", "--ollama", vocabulary, "--json")
    assert json.loads(result.stdout)["check"]["gain_kept"] > 0.95
    for question, answer in answers.items():
        reply = programs.ollama_chat(vocabulary, [{"role": "user", "content": question}], options={"temperature": 0})
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
