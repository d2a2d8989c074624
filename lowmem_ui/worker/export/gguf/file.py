"""A GGUF file from the merged model, and the same file read back for the check."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from lowmem_ui.data.vocabulary import Vocabulary
from lowmem_ui.exports.modelfile import MODELFILE, modelfile
from lowmem_ui.exports.order import Order
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.plan.headers import Span
from lowmem_ui.worker.export.gguf import encoding
from lowmem_ui.worker.export.gguf.architecture import Architecture, Form
from lowmem_ui.worker.export.merged import Merged, MergedWeight
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.model.skeleton import read_config
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.stored import Blocks, Weight

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class _Tensor:
    weight: MergedWeight
    form: Form
    kind: Any

    @property
    def num_bytes(self) -> int:
        return encoding.size_of(self.weight.shape, self.kind)

    @property
    def padding(self) -> bytes:
        return bytes(-self.num_bytes % _ALIGNMENT)

    def chunks(self, pipe: Pipe) -> Iterator[bytes | memoryview]:
        form, kind = self.form, self.kind
        yield from self.weight.blocks(pipe, lambda rows: encoding.encode(form.to_gguf(rows), kind), form.head_rows)
        yield self.padding


def gguf_files(order: Order, merged: Merged, pipe: Pipe, on_note: Callable[[str], None]) -> dict[str, list[Piece]]:
    architecture, tensors = _plan(order, merged)
    generation = order.trained.generation_settings()
    vocabulary = Vocabulary(tokenizer_of(order.trained), generation)
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{order.settings.gguf_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    vocabulary.describe(writer, architecture.config.vocab_size, order.name)
    for name, key in _SAMPLING.items():
        if generation.get(name) is not None:
            getattr(writer, f"add_sampling_{key}")(generation[name])

    pieces = []
    for name, values in architecture.describe(writer).items():
        content = bytes(files.raw_bytes(values.float()))
        writer.add_tensor_info(name, values.shape, np.float32, len(content))
        pieces.append(Piece.of(content + bytes(-len(content) % _ALIGNMENT)))
    for tensor in tensors.values():
        writer.add_tensor_info(tensor.form.name, tensor.weight.shape, np.float32, tensor.num_bytes, tensor.kind)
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
    for key, tensor in reversed(_plan(order, merged)[1].items()):
        end -= tensor.num_bytes + len(tensor.padding)
        num_rows = tensor.weight.shape[0]
        span = Span(path, end, "U8", (num_rows, tensor.num_bytes // num_rows))
        weights[key] = _Written(tensor.weight.shape, span, tensor)
    return weights


@dataclass(frozen=True, eq=False)
class _Written(Weight):
    span: Span
    tensor: _Tensor

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, stop in self._row_ranges(max_weights, multiple * self.tensor.form.head_rows):
            yield start, self._decoded(files.read(self.span.rows(start, stop)))

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        return self._decoded(files.read_rows(self.span, rows))

    def _decoded(self, content: torch.Tensor) -> torch.Tensor:
        return self.tensor.form.from_gguf(encoding.decode(content, self.tensor.kind).view(-1, *self.shape[1:]))


def _plan(order: Order, merged: Merged) -> tuple[Architecture, dict[str, _Tensor]]:
    architecture = Architecture(read_config(order.trained.base.folder, merged.config_changes))
    forms = architecture.forms(architecture.skeleton.place(merged.weights).keys)
    head = "output.weight" if Form("output.weight") in forms.values() else "token_embd.weight"
    mix, num_layers = order.settings.gguf_type, architecture.config.num_hidden_layers
    tensors = {}
    for key, form in forms.items():
        kind = encoding.type_of(form.name, merged.weights[key].shape, mix, num_layers, is_head=form.name == head)
        tensors[key] = _Tensor(merged.weights[key], form, kind)
    return architecture, tensors


def _header(writer: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "header"
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        content = path.read_bytes()
    return content + bytes(-len(content) % _ALIGNMENT)
