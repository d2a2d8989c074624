"""Builds a GGUF file and its Modelfile from the merged model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch

from lowmem_ui import system
from lowmem_ui.exports.modelfile import MODELFILE, modelfile
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.exports.request import ExportRequest
from lowmem_ui.models.gguf.families import GGUF_ARCHITECTURES
from lowmem_ui.models.gguf.vocabulary import Vocabulary
from lowmem_ui.worker.export.merged import Merged, MergedWeight
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.gguf import encoding, hyperparameters
from lowmem_ui.worker.gguf.forms import Form, forms_of
from lowmem_ui.worker.model.skeleton import read_config
from lowmem_ui.worker.weights import files

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class _Tensor:
    weights: dict[str, MergedWeight]  # A single weight, or one for each of a layer's experts.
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
            # Rows are encoded independently, so they are reordered afterwards, when the matrix is at its smallest.
            if order:
                rows = np.frombuffer(b"".join(blocks), np.uint8).reshape(len(order), -1)
                yield from (rows[number].data for number in order)
            else:
                yield from blocks
        yield self.padding

    def _encoded(self, rows: torch.Tensor) -> memoryview:
        return encoding.encode(self.form.to_gguf(rows.flatten(0, 1) if rows.dim() > 2 else rows), self.kind)


def gguf_files(
    request: ExportRequest, merged: Merged, pipe: Pipe, on_note: Callable[[str], None]
) -> dict[str, list[Piece]]:
    config, tensors = _plan(request, merged)
    generation = request.trained.generation_settings()
    vocabulary = Vocabulary(tokenizer_of(request.trained), generation)
    writer = gguf.GGUFWriter(None, GGUF_ARCHITECTURES[config.model_type])
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{request.settings.gguf_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    vocabulary.describe(writer, config.get_text_config().vocab_size, request.name)
    for name, key in _SAMPLING.items():
        if generation.get(name) is not None:
            getattr(writer, f"add_sampling_{key}")(generation[name])

    pieces = []
    for name, values in hyperparameters.describe(writer, config, on_note).items():
        content = bytes(files.raw_bytes(values.float()))
        writer.add_tensor_info(name, values.shape, np.float32, len(content))
        pieces.append(Piece.of(content + bytes(-len(content) % _ALIGNMENT)))
    for tensor in tensors:
        writer.add_tensor_info(tensor.form.name, tensor.shape, np.float32, tensor.num_bytes, tensor.kind)
        pieces.append(Piece(tensor.num_bytes + len(tensor.padding), partial(tensor.chunks, pipe)))
    return {
        request.gguf_name: [Piece.of(_header(writer)), *pieces],
        MODELFILE: [Piece.of(modelfile(request.gguf_name, vocabulary, generation, on_note).encode())],
    }


def _plan(request: ExportRequest, merged: Merged) -> tuple[Any, list[_Tensor]]:
    config = read_config(request.trained.base.folder, merged.config_changes)
    hyperparameters.require_statable(config)
    forms = forms_of(config, merged.weights)
    head = "output.weight" if Form("output.weight") in forms else "token_embd.weight"
    mix, num_layers = request.settings.gguf_type, config.get_text_config().num_hidden_layers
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
