"""A GGUF file from the merged model, and the same file read back for the check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from lowmem_ui import system
from lowmem_ui.data.vocabulary import Vocabulary
from lowmem_ui.exports.modelfile import MODELFILE, modelfile
from lowmem_ui.exports.order import Order
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.plan.exporting import GGUF_ARCHITECTURES
from lowmem_ui.plan.headers import Span
from lowmem_ui.plan.layers import holds_experts
from lowmem_ui.worker.export.gguf import encoding, hyperparameters
from lowmem_ui.worker.export.gguf.forms import Form, forms_of
from lowmem_ui.worker.export.merged import Merged, MergedWeight
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.model.skeleton import read_config
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.assembled import Experts
from lowmem_ui.worker.weights.stored import Blocks, Weight

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class _Tensor:
    weights: dict[str, MergedWeight]  # One, or that of each of a layer's experts.
    form: Form
    shape: tuple[int, ...]
    kind: Any

    @property
    def num_bytes(self) -> int:
        return encoding.size_of(self.shape, self.kind)

    @property
    def padding(self) -> bytes:
        return bytes(-self.num_bytes % _ALIGNMENT)

    def chunks(self, pipe: Pipe) -> Iterator[bytes | memoryview]:
        order = self.form.row_order
        for weight in self.weights.values():
            blocks = weight.blocks(pipe, self._encoded, self.form.head_rows, stored_as=encoding.FLOATS.get(self.kind))
            if order:  # Each row is encoded by itself, so this holds the matrix only in its small form.
                rows = np.frombuffer(b"".join(blocks), np.uint8).reshape(len(order), -1)
                yield from (rows[number].data for number in order)
            else:
                yield from blocks
        yield self.padding

    def _encoded(self, rows: torch.Tensor) -> memoryview:
        return encoding.encode(self.form.to_gguf(rows.flatten(0, 1) if rows.dim() > 2 else rows), self.kind)


def gguf_files(order: Order, merged: Merged, pipe: Pipe, on_note: Callable[[str], None]) -> dict[str, list[Piece]]:
    config, tensors = _plan(order, merged)
    generation = order.trained.generation_settings()
    vocabulary = Vocabulary(tokenizer_of(order.trained), generation)
    writer = gguf.GGUFWriter(None, GGUF_ARCHITECTURES[config.model_type])
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{order.settings.gguf_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    vocabulary.describe(writer, config.get_text_config().vocab_size, order.name)
    for name, key in _SAMPLING.items():
        if generation.get(name) is not None:
            getattr(writer, f"add_sampling_{key}")(generation[name])

    pieces = []
    for name, values in hyperparameters.describe(writer, config.get_text_config()).items():
        content = bytes(files.raw_bytes(values.float()))
        writer.add_tensor_info(name, values.shape, np.float32, len(content))
        pieces.append(Piece.of(content + bytes(-len(content) % _ALIGNMENT)))
    for tensor in tensors:
        writer.add_tensor_info(tensor.form.name, tensor.shape, np.float32, tensor.num_bytes, tensor.kind)
        pieces.append(Piece(tensor.num_bytes + len(tensor.padding), partial(tensor.chunks, pipe)))
    return {
        order.gguf_name: [Piece.of(_header(writer)), *pieces],
        MODELFILE: [Piece.of(modelfile(order.gguf_name, vocabulary, generation, on_note).encode())],
    }


def read_back(order: Order, merged: Merged) -> dict[str, Weight]:
    """The written weights, under the base's keys. What a GGUF leaves out, such as a vision tower, is the base's.

    Places are counted back from the file's end: the gguf package's reader takes gigabytes for a large vocabulary.
    """
    path = order.folder / order.gguf_name
    weights, end = {key: each.original for key, each in merged.weights.items()}, path.stat().st_size
    for tensor in reversed(_plan(order, merged)[1]):
        end -= tensor.num_bytes + len(tensor.padding)
        size = tensor.num_bytes // len(tensor.weights)
        for place, (key, weight) in enumerate(tensor.weights.items()):
            weights[key] = _written(path, end + place * size, size, weight.shape, tensor)
    return weights


def _written(path: Path, start: int, num_bytes: int, shape: tuple[int, ...], tensor: _Tensor) -> Weight:
    size = num_bytes // shape[0]
    if holds_experts(shape):
        return Experts.of(
            [_written(path, start + number * size, size, shape[1:], tensor) for number in range(shape[0])]
        )
    return _Written(shape, Span(path, start, "U8", (shape[0], size)), tensor)


@dataclass(frozen=True, eq=False)
class _Written(Weight):
    span: Span
    tensor: _Tensor

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, stop in self._row_ranges(max_weights, multiple * self.tensor.form.head_rows):
            if self.tensor.form.row_order:
                yield start, self.read_rows(list(range(start, stop)))
            else:
                yield start, self._decoded(files.read(self.span.rows(start, stop)))

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        order = self.tensor.form.row_order
        return self._decoded(files.read_rows(self.span, np.argsort(order)[rows].tolist() if order else rows))

    def _decoded(self, content: torch.Tensor) -> torch.Tensor:
        return self.tensor.form.from_gguf(encoding.decode(content, self.tensor.kind).view(-1, *self.shape[1:]))


def _plan(order: Order, merged: Merged) -> tuple[Any, list[_Tensor]]:
    config = read_config(order.trained.base.folder, merged.config_changes)
    forms = forms_of(config, merged.weights)
    head = "output.weight" if Form("output.weight") in forms else "token_embd.weight"
    mix, num_layers = order.settings.gguf_type, config.get_text_config().num_hidden_layers
    tensors = []
    for form, keys in forms.items():
        shape = merged.weights[keys[0]].shape
        shape = (len(keys), *shape) if len(keys) > 1 else shape[::2] if "conv1d" in form.name else shape
        kind = encoding.type_of(form.name, shape, mix, num_layers, is_head=form.name == head)
        tensors.append(_Tensor({key: merged.weights[key] for key in keys}, form, shape, kind))
    return config, tensors


def _header(writer: Any) -> bytes:
    with system.scratch_folder() as folder:
        path = folder / "header"
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        content = path.read_bytes()
    return content + bytes(-len(content) % _ALIGNMENT)
