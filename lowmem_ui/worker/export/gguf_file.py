"""Builds a GGUF from a merged model whose base is in safetensors."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from lowmem_ui import system
from lowmem_ui.exports.request import ExportRequest
from lowmem_ui.models.gguf.families import GGUF_ARCHITECTURES
from lowmem_ui.models.gguf.vocabulary import Vocabulary
from lowmem_ui.worker.export.gguf_tensor import GgufTensor, Importance, padding
from lowmem_ui.worker.export.merged import Merged
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.gguf import encoding, hyperparameters
from lowmem_ui.worker.gguf.forms import Form, forms_of
from lowmem_ui.worker.model.skeleton import read_config
from lowmem_ui.worker.weights import files

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


def gguf_pieces(
    request: ExportRequest,
    merged: Merged,
    vocabulary: Vocabulary,
    pipe: Pipe,
    importance: Importance,
    on_note: Callable[[str], None],
) -> list[Piece]:
    config, tensors = _plan(request, merged)
    generation = request.trained.generation_settings()
    writer = gguf.GGUFWriter(None, GGUF_ARCHITECTURES[config.model_type])
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{request.gguf_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    vocabulary.describe(writer, config.get_text_config().vocab_size, request.name)
    for name, key in _SAMPLING.items():
        if generation.get(name) is not None:
            getattr(writer, f"add_sampling_{key}")(generation[name])

    pieces = []
    for name, values in hyperparameters.describe(writer, config, on_note).items():
        content = bytes(files.raw_bytes(values.float()))
        writer.add_tensor_info(name, values.shape, np.float32, len(content))
        pieces.append(Piece.of(content + padding(len(content))))
    for tensor in tensors:
        writer.add_tensor_info(tensor.form.name, tensor.shape, np.float32, tensor.num_bytes, tensor.kind)
        pieces.append(tensor.piece(pipe, importance))
    return [header_piece(writer), *pieces]


def _plan(request: ExportRequest, merged: Merged) -> tuple[Any, list[GgufTensor]]:
    config = read_config(request.trained.base.folder, merged.config_changes)
    hyperparameters.require_statable(config)
    forms = forms_of(config, merged.weights)
    head = "output.weight" if Form("output.weight") in forms else "token_embd.weight"
    mix, num_layers = request.gguf_type, config.get_text_config().num_hidden_layers
    tensors = []
    for form, keys in forms.items():
        shape = merged.weights[keys[0]].shape
        shape = (len(keys), *shape) if len(keys) > 1 else form.shape_in_gguf(shape)
        kind = encoding.type_of(form.name, shape, mix, num_layers, is_head=form.name == head)
        kind = gguf.GGMLQuantizationType.F32 if form.needs_fp32 else kind
        tensors.append(GgufTensor([merged.weights[key] for key in keys], form, shape, kind))
    return config, tensors


def header_piece(writer: Any) -> Piece:
    with system.scratch_folder() as folder:
        path = folder / "header"
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        content = path.read_bytes()
    return Piece.of(content + padding(len(content)))
