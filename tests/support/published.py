"""Tiny models in FP8 and MXFP4, laid out as published ones are, each beside a copy in floats."""

import json
import math
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import LARGE_GEMMA4, save_model


def fp8(block=None, **options):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **options}


def compressed(**weights):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, **weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head"],
    }


def in_fp8(tile, suffix="_scale_inv", *, stored=lambda scales: scales, powers=False, codes=torch.float8_e4m3fn, **more):
    """A tile's side of None is the whole side. `stored` gives the scales their form in the file."""

    def encode(key, weight):
        rows, columns = weight.shape[-2:]
        height, width = tile[0] or rows, tile[1] or columns
        grid = (*weight.shape[:-2], math.ceil(rows / height), math.ceil(columns / width))
        # Scales that differ widely show up a tile that is given its neighbour's.
        scales = weight.abs().max() / 448 * 2 ** (4 * torch.rand(grid) + 0.1)
        scales = 2 ** scales.log2().ceil() if powers else scales.bfloat16().float()
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
        rounded = (weight / spread).to(codes)
        others = {key.removesuffix("weight") + name: torch.tensor(value) for name, value in more.items()}
        return {key: rounded, key + suffix: stored(scales), **others}, rounded.float() * spread

    return encode


def in_fbgemm(key, weight):
    """Llama 4's experts are inputs x outputs, and yet the scales of down_proj are stored as a column."""
    if weight.dim() == 2:
        return in_fp8((1, None), "_scale")(key, weight)
    return in_fp8((None, 1), "_scale", stored=lambda scales: scales.mT if "down" in key else scales)(key, weight)


def in_mxfp4(key, weight):
    """gguf-py quantises and decodes. Its bytes pair weights that are 16 apart, and gpt-oss's pair neighbours."""
    if weight.dim() == 2:
        return {key: weight}, weight
    kind, rows = gguf.GGMLQuantizationType.MXFP4, weight.mT.contiguous()
    rows = rows * (2.0 ** torch.randint(-2, 2, rows[..., ::32].shape)).repeat_interleave(32, -1)
    packed = gguf.quantize(rows.numpy(), kind)
    groups = packed.reshape(*rows.shape[:2], -1, 17)
    codes = np.concatenate([groups[..., 1:] & 15, groups[..., 1:] >> 4], -1)
    parts = {f"{key}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{key}_scales": groups[..., 0]}
    decoded = torch.from_numpy(gguf.dequantize(packed, kind)).mT
    return {name: torch.from_numpy(part) for name, part in parts.items()}, decoded


_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
_MODELS = {"gemma4_text": LARGE_GEMMA4, "gpt_oss": _EXPERTS, "llama4_text": {**_EXPERTS, "intermediate_size_mlp": 96}}
_UE8M0 = fp8([16, 32], scale_fmt="ue8m0")
# Each layout's family, its quantization_config and its encoder.
LAYOUTS = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, in_mxfp4),
    "blocks": ("qwen3", fp8([16, 32]), in_fp8((16, 32))),
    "ue8m0": ("llama", _UE8M0, in_fp8((16, 32), powers=True, stored=lambda each: each.to(torch.float8_e8m0fnu))),
    "ue8m0 bytes": ("llama", _UE8M0, in_fp8((16, 32), powers=True, stored=lambda each: (each.log2() + 127).byte())),
    "tensor": (
        "mistral",
        fp8(activation_scheme="static"),
        in_fp8((None, None), stored=lambda scales: scales.bfloat16().view(()), activation_scale=0.5),
    ),
    "experts stacked": ("gemma4_text", fp8([16, 32]), in_fp8((16, 32))),
    "experts apart": ("qwen3_moe", fp8([16, 32]), in_fp8((16, 32))),
    # 64 and 96 also divide evenly into two, so these shapes alone would suggest other blocks.
    "ragged": ("llama", fp8([56, 56]), in_fp8((56, 56))),
    "fbgemm": ("llama", {"quant_method": "fbgemm_fp8"}, in_fbgemm),
    "fbgemm experts": ("llama4_text", {"quant_method": "fbgemm_fp8"}, in_fbgemm),
    "compressed ragged": (
        "llama",
        compressed(strategy="block", block_structure=[56, 40]),
        in_fp8((56, 40), "_scale"),
    ),
    "compressed channel": (
        "qwen3_moe",
        compressed(strategy="channel"),
        in_fp8((1, None), "_scale", stored=torch.Tensor.bfloat16),
    ),
    "compressed tensor": (
        "llama",
        compressed(strategy="tensor"),
        in_fp8((None, None), "_scale", stored=torch.flatten, input_scale=[0.5]),
    ),
    "e5m2": ("llama", fp8([16, 32]), in_fp8((16, 32), codes=torch.float8_e5m2)),
}


def publish(folder, layout, *, also=(), **changes):
    """Return the folders of a quantised model and of its decoded weights. `also` names more keys to quantise."""
    family, options, encode = LAYOUTS[layout]
    plain = save_model(folder / "plain", family, **_MODELS.get(family, {}), **changes)
    packed, floats, stored = shutil.copytree(plain, folder / "packed"), load_file(plain / "model.safetensors"), {}
    for key, weight in floats.items():
        if key in also or (key.endswith(("_proj.weight", "_proj")) and ".layers." in key and "router" not in key):
            parts, floats[key] = encode(key, weight)
            stored |= parts
        else:
            stored[key] = weight
    write_weights(plain, floats)
    write_weights(packed, stored)
    return with_settings(packed, quantization_config=options), plain


def write_weights(folder, tensors):
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def with_settings(folder, **settings):
    config = json.loads((folder / "config.json").read_bytes()) | settings
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
