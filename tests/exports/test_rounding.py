"""A small update survives rounding to 16 bits, and the bytes depend on nothing but the base and the adapter."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from lowmem_ui.hardware.devices.cpu import Cpu
from lowmem_ui.hardware.devices.cuda import Cuda
from lowmem_ui.worker.export.rounding import ExactProduct, StochasticRounding
from tests.support import stock
from tests.support.exports import export, foreign_adapter
from tests.support.models import save_model

HALVES = [torch.bfloat16, torch.float16]
KEY = "model.layers.1.mlp.up_proj.weight"


def written(folder):
    if path := next(folder.glob("*.gguf"), None):
        (tensor,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "blk.1.ffn_up.weight")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return load_file(folder / "model.safetensors")[KEY].float()


@pytest.mark.parametrize(
    ("dtype", "alpha", "settings"),
    [
        (torch.bfloat16, 0.05, {}),
        pytest.param(torch.bfloat16, 0.05, {"merge_into": "nf4"}, marks=pytest.mark.slow),
        (torch.bfloat16, 0.05, {"to": "gguf", "gguf_type": "bf16"}),
        (torch.float16, 0.006, {}),
        pytest.param(torch.float16, 0.006, {"to": "gguf", "gguf_type": "f16"}, marks=pytest.mark.slow),
    ],
)
def test_an_update_of_less_than_half_a_step_is_kept(dtype, alpha, settings, tiny_model, tmp_path):
    base = tiny_model(dtype=dtype, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    tuned = foreign_adapter(base, tmp_path / "adapter", target_modules=["up_proj"], lora_alpha=alpha)
    update = tuned.base_model.model.get_submodule(KEY.removesuffix(".weight")).get_delta_weight("default").detach()
    before = stock.load_base(base, settings.get("merge_into", "none")).get_parameter(KEY).detach()

    def share_kept(after):
        return (((after - before) * update).sum() / update.square().sum()).item()

    assert share_kept((before + update).to(dtype).float()) < 0.7
    assert share_kept(written(export(tmp_path / "adapter", tmp_path / "out", **settings))) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("options", [{}, pytest.param({"use_dora": True}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])  # In fp32, the sum's last bit shows.
def test_the_bytes_are_the_same_on_a_card_and_in_any_blocks(dtype, options, card, tiny_model, tmp_path, monkeypatch):
    foreign_adapter(tiny_model(dtype=dtype), tmp_path / "adapter", r=48, **options)

    def content(name, **more):
        return (export(tmp_path / "adapter", tmp_path / name, strength=0.7, **more) / "model.safetensors").read_bytes()

    whole = content("whole")
    monkeypatch.setattr(Cpu, "export_block_weights", 100)
    monkeypatch.setattr(Cuda, "export_block_weights", 3000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert content("rows") == whole
    assert content("card", on=card) == whole


def test_a_product_does_not_depend_on_the_order_of_its_terms():
    torch.manual_seed(0)
    left, right, order = torch.randn(40, 300) * torch.randn(300).exp(), torch.randn(300, 50), torch.randperm(300)
    product = ExactProduct(left, right).add_to(torch.zeros(40, 50), 0)
    assert torch.equal(product, ExactProduct(left[:, order], right[order]).add_to(torch.zeros(40, 50), 0))
    assert not torch.equal(left @ right, left[:, order] @ right[order])
    assert stock.distance(product, left.double() @ right.double()) < 2e-6


@pytest.mark.parametrize("strength", [1, 0.5])
@pytest.mark.parametrize("dtype", HALVES)
def test_rows_that_the_adapter_leaves_alone_keep_every_bit(dtype, strength, tmp_path):
    base, adapter = save_model(tmp_path / "base", dtype=dtype), tmp_path / "adapter"
    before = {key: value.clone() for key, value in load_file(base / "model.safetensors").items()}
    before[KEY][:8, :5] = torch.tensor([-0.0, 0.0, 1e-7, torch.finfo(dtype).max, torch.finfo(dtype).min])
    save_file(before, base / "model.safetensors")
    tuned = foreign_adapter(base, adapter, target_modules=["up_proj"])
    tuned.base_model.model.get_submodule(KEY.removesuffix(".weight")).lora_B["default"].weight.data[:8] = 0
    tuned.save_pretrained(adapter)
    after = load_file(export(adapter, tmp_path / "out", strength=strength) / "model.safetensors")
    is_same = {key: (before[key].view(torch.int16) == after[key].view(torch.int16)) for key in before}
    assert is_same[KEY][:8].all()
    assert all(is_same[key].all() == ("up_proj" not in key) for key in before)


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_neither_makes_nor_hides_a_value_that_is_not_finite(dtype):
    most = torch.finfo(dtype).max
    block = torch.tensor([most * 1.003, -most * 1.003, most * 0.9999, torch.inf, -torch.inf, torch.nan]).repeat(500, 1)
    block.view(torch.int32)[::2, -1] = 2**31 - 1  # CUDA's NaN, which any noise would carry into the sign.
    rounded = StochasticRounding("name", block.shape, dtype)(block, 0)
    assert torch.equal(rounded.isfinite(), block.isfinite())
    assert torch.equal(rounded.isnan(), block.isnan())


def test_every_row_and_column_is_rounded_fairly_and_each_tensor_in_its_own_way():
    block = torch.full((1000, 1000), 1 + 0.25 / 128)
    first, second = (StochasticRounding(name, block.shape, torch.bfloat16)(block, 0) > 1 for name in "ab")
    assert all((first.float().mean(dim) - 0.25).abs().max() < 0.07 for dim in (0, 1))
    assert (first & second).float().mean().item() == pytest.approx(0.25**2, abs=0.003)
