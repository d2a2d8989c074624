"""A GGUF trains as its decoded weights do in stock transformers and PEFT."""

import copy

import gguf
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowmem_ui import api
from lowmem_ui.models.base import find_base
from lowmem_ui.models.gguf.refusals import DECODED_TYPES
from lowmem_ui.models.tokenizer import load_tokenizer
from lowmem_ui.settings.schema import Recipe
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.gguf import encoding, grids
from lowmem_ui.worker.gguf.reading import weights_of
from lowmem_ui.worker.model.skeleton import read_config
from tests.exports.test_gguf import MODELS
from tests.support import programs, stock, vocabularies
from tests.support.engine import build_stepper, gradients_of, layout_on, random_rows
from tests.support.engine import weights_of as adapter_of
from tests.support.ggufs import WIDE, quantised, save_gguf, tensors_in
from tests.support.programs import needs_llama_cpp
from tests.support.runs import adapter_bytes, at_step, copy_run, prepare_run, work, write_data

RECIPE = Recipe(rank=4, alpha=8, modules=None)
# Each of llama.cpp's mixes, and the type that it is here for.
MIXES = {name: name for name in ("F32", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "MXFP4")}
MIXES |= {"Q3_K_M": "Q3_K", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS", "F16": "F16"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("wide"), **WIDE)


def require_as_stock(path, plain, device, **layout):
    stepper = build_stepper(path, RECIPE, device, layout_on(device, plain.config.num_hidden_layers, **layout))
    weights, rows = adapter_of(stepper), random_rows()
    targets = sorted({key.removeprefix("base_model.model.").partition(".lora_")[0] for key in weights})
    tuned = stock.with_lora(plain, RECIPE, weights, targets)
    expected = sum(stock.summed_loss(tuned, row) for row in rows) / sum(row.num_learned for row in rows)
    expected.backward()
    assert stepper.gradients(rows) == pytest.approx(expected.item(), rel=1e-5)
    assert stock.distance(gradients_of(stepper), stock.gradients(tuned)) < 1e-4


@needs_llama_cpp
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.sampled
def test_each_type_trains_as_its_decoded_weights_do(mix, wide, tmp_path):
    path = quantised(wide, mix, tmp_path / "model.gguf")
    tensors = tensors_in(path)
    assert MIXES[mix] in {tensor.tensor_type.name for tensor in tensors.values()}
    plain, names = stock.load_base(wide.parents[1] / "original"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in plain.named_parameters():
        tensor = tensors[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp has each pair that RoPE turns side by side.
            heads = values.view(-1, 64, 256)
            values = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).view(-1, 256)
        weight.data = values
    require_as_stock(path, plain, Device(), homes=("ram", "disk"), head_home="disk", block_weights=5000)


def test_the_mixes_above_cover_every_type_that_is_let_in():
    assert {*MIXES.values()} == {*DECODED_TYPES} == {kind.name for kind in [*grids.GRIDS, *grids.FLOATS]}


@needs_llama_cpp
@pytest.mark.parametrize("case", MODELS)
@pytest.mark.sampled
def test_each_family_trains_as_its_decoded_weights_do_and_reads_text_as_llama_cpp_does(case, tmp_path):
    family, changes = MODELS[case]
    path = quantised(save_gguf(tmp_path, family, **changes), "Q4_K_M", tmp_path / "model.gguf")
    base = find_base(str(path))
    config = read_config(base.folder)
    plain = transformers.AutoModelForCausalLM.from_config(
        copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager"
    )
    decoded = weights_of(base.gguf.header, config, encoding.decode)
    plain.load_state_dict({name: weight.read_whole() for name, weight in decoded.items()}, strict=False)
    require_as_stock(path, plain.eval(), Device(), head_home="disk", block_weights=1000)
    tokenizer = load_tokenizer(base.folder)
    assert programs.llama_tokens(path, vocabularies.AWKWARD) == tokenizer.encode(vocabularies.AWKWARD)


@needs_llama_cpp
@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS"])
def test_packed_weights_are_decoded_on_the_card_from_every_home(mix, card, wide, tmp_path):
    path = quantised(wide, mix, tmp_path / "model.gguf")
    on_cpu, rows = build_stepper(path, RECIPE, Device()), random_rows()
    on_cpu.gradients(rows)
    for homes in [("vram", "ram"), ("disk", "vram")]:
        stepper = build_stepper(path, RECIPE, card, layout_on(card, 2, homes=homes, head_home=homes[1]))
        stepper.gradients(rows)
        assert stock.distance(gradients_of(stepper), gradients_of(on_cpu)) < 1e-4


@given(kind=st.sampled_from(list(grids.GRIDS)), seed=st.integers(0, 99))
def test_any_bytes_decode_as_the_gguf_package_has_them(kind, seed):
    size = 512 // gguf.GGML_QUANT_SIZES[kind][0] * gguf.GGML_QUANT_SIZES[kind][1]
    content = torch.randint(256, (3, size), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    expected = encoding.decode(content, kind)
    assert torch.equal(grids.decode(content, kind)[expected.isfinite()], expected[expected.isfinite()])


def test_a_gguf_run_resumes_to_the_same_adapter_and_chats_and_its_file_is_only_read(tmp_path):
    path = save_gguf(tmp_path, gguf_type="q8_0")
    before, run = (path.read_bytes(), sorted(path.parent.iterdir())), prepare_run(tmp_path, path)
    stopped = copy_run(run, tmp_path / "stopped")
    assert work(run)["state"] == "finished"
    assert work(stopped, on_event=at_step(3, stopped.stop_request.touch))["step"] < 6
    work(stopped)
    assert adapter_bytes(stopped) == adapter_bytes(run)
    *_, turn = api.chat(run.path, "Say 1.", max_tokens=4, temperature=0)
    assert turn["tuned"]
    assert (path.read_bytes(), sorted(path.parent.iterdir())) == before


def test_the_plan_counts_packed_sizes_and_no_copy_on_disk(wide, tmp_path):
    small = save_gguf(tmp_path, gguf_type="q4_k_m", **WIDE)
    sizes = [sum(span.num_bytes for span in find_base(str(path)).tensors().values()) for path in (wide, small)]
    assert sizes == [sum(tensor.n_bytes for tensor in tensors_in(path).values()) for path in (wide, small)]
    plans = [api.plan(path, write_data(tmp_path / "data.json")) for path in (wide.parents[1] / "original", small)]
    assert plans[1]["disk_bytes"] == plans[0]["disk_bytes"]
    with pytest.raises(api.InputError, match="trains as it is"):
        api.plan(small, tmp_path / "data.json", quant="nf4")
