"""The merged model as safetensors shards that stock transformers loads: in floats, in NF4 or in int8."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lowmem_ui.models.base import Base
from lowmem_ui.models.headers import ITEM_BYTES
from lowmem_ui.models.layers import layer_matrices
from lowmem_ui.models.refusals import INDEX
from lowmem_ui.settings.schema import Quant
from lowmem_ui.worker.export.merged import Merged, MergedWeight
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.quantise import GROUP_SIZE, QuantisedMatrix, quantise_block


@dataclass(frozen=True)
class _Group:
    """Tensors that are written together, into one shard."""

    contents: files.Contents
    piece: Piece


def model_files(base: Base, merged: Merged, quant: Quant, shard_bytes: int, pipe: Pipe) -> dict[str, list[Piece]]:
    config = {name: value for name, value in base.config.items() if name != "quantization_config"}
    config |= merged.config_changes
    if base.is_gguf:  # Otherwise transformers would go by the first tensor, which may be a norm in fp32.
        config["dtype"] = str(files.TORCH_TYPES[base.float_type()]).removeprefix("torch.")
    if "text_config" in config:
        config["text_config"] = {**config["text_config"], **merged.config_changes}
    linears: set[str] = set()
    if quant != "none":
        linears, config["quantization_config"] = _quantisation(base, merged, quant)
    groups = [
        _quantised(key, weight, quant, pipe) if key in linears else _in_floats(key, weight, pipe)
        for key, weight in merged.weights.items()
    ]
    return {**_sharded(groups, shard_bytes), "config.json": [_json_piece(config)]}


def _in_floats(key: str, weight: MergedWeight, pipe: Pipe) -> _Group:
    contents, dtype = {key: (weight.dtype, weight.shape)}, files.TORCH_TYPES[weight.dtype]
    chunks = partial(weight.blocks, pipe, lambda _, block: files.raw_bytes(block.to(dtype)), stored_as=dtype)
    return _Group(contents, Piece(_size(contents), chunks))


def _quantised(key: str, weight: MergedWeight, quant: Quant, pipe: Pipe) -> _Group:
    shape = weight.shape[::-1] if weight.inputs_first else weight.shape
    matrix = QuantisedMatrix(key, shape, files.TORCH_TYPES[weight.dtype], quant)

    def chunks() -> Iterator[memoryview]:
        blocks = weight.blocks(pipe, lambda _, block: quantise_block(block, quant), GROUP_SIZE, outputs_first=True)
        return matrix.chunks(blocks)

    return _Group(matrix.contents(), Piece(_size(matrix.contents()), chunks))


def _quantisation(base: Base, merged: Merged, quant: Quant) -> tuple[set[str], dict[str, Any]]:
    """Return the keys to quantise, and the `quantization_config` that tells transformers so."""
    from transformers import BitsAndBytesConfig

    from lowmem_ui.worker.model.skeleton import Skeleton, read_config

    skeleton = Skeleton(read_config(base.folder, merged.config_changes), torch.float32)
    keys, quantised = skeleton.place(merged.weights).keys, set(layer_matrices(base.tensors()))
    # transformers quantises only linear modules, so experts stay floats.
    linears = {name: key for name in skeleton.linears if (key := keys.get(f"{name}.weight", "")) in quantised}
    modules = dict(skeleton.module.named_modules())
    if quant == "nf4":
        linears = {name: key for name, key in linears.items() if _suits_cpu_kernel(modules[name])} or linears
    options = BitsAndBytesConfig(
        load_in_8bit=quant == "int8",
        load_in_4bit=quant == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=files.TORCH_TYPES[merged.weights[min(linears.values())].dtype],
        llm_int8_skip_modules=[
            name for name, module in modules.items() if isinstance(module, torch.nn.Linear) and name not in linears
        ],
    )
    return set(linears.values()), options.to_dict()


def _suits_cpu_kernel(module: Any) -> bool:
    """Whether bitsandbytes can run a 4-bit matrix of this shape on a CPU with AVX-512.

    It crashes on other shapes, such as Qwen3.5's small gates.
    """
    return getattr(module, "out_features", 0) % 32 == getattr(module, "in_features", 0) % GROUP_SIZE == 0


def _sharded(groups: list[_Group], shard_bytes: int) -> dict[str, list[Piece]]:
    shards: list[list[_Group]] = []
    room = -1
    for group in groups:
        if group.piece.num_bytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(group)
        room -= group.piece.num_bytes
    result = {}
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        contents = {key: entry for group in shard for key, entry in group.contents.items()}
        result[name] = [Piece.of(files.header_bytes(contents)), *(group.piece for group in shard)]
        weight_map |= dict.fromkeys(contents, name)
    if len(shards) > 1:
        total_size = sum(group.piece.num_bytes for group in groups)
        result[INDEX] = [_json_piece({"metadata": {"total_size": total_size}, "weight_map": weight_map})]
    return result


def _size(contents: files.Contents) -> int:
    return sum(math.prod(shape) * ITEM_BYTES[dtype] for dtype, shape in contents.values())


def _json_piece(content: dict[str, Any]) -> Piece:
    return Piece.of(json.dumps(content, indent=2).encode())
