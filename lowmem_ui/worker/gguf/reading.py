"""Loads an exported GGUF as a model for the export's check, taking its config and tensors from the file alone."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowmem_ui.models.gguf.config_from_header import config_of
from lowmem_ui.models.gguf.header import BrokenFile, Entry, Header
from lowmem_ui.models.headers import Span
from lowmem_ui.models.layers import holds_experts
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.gguf import encoding
from lowmem_ui.worker.gguf.forms import Form, Forms
from lowmem_ui.worker.model.streamed import FileModel
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.assembled import Experts, Joined
from lowmem_ui.worker.weights.stored import Blocks, Weight


def read_model(path: Path, device: Device) -> FileModel:
    header = Header.of(path)
    config = config_of(header)
    model = FileModel(config, device, torch.float32)
    forms, (embedding, head) = Forms(config, model.skeleton), model.skeleton.embedding_and_head_names
    weights, used = {}, set()
    for name, tensor in model.module.state_dict().items():
        parts = forms.of_experts(name) if holds_experts(tuple(tensor.shape)) else []
        if not parts or parts[0].name not in header.tensors:
            parts = [forms.of(embedding if name == head and config.tie_word_embeddings else name)]
        weights[name] = _weight([(header.entry(form.name), form) for form in parts], tuple(tensor.shape))
        used |= {form.name for form in parts}
    if unused := sorted(name for name in header.tensors.keys() - used if not name.startswith("rope_")):
        raise BrokenFile(f"its header describes a model that has no place for {unused[0]}")
    model.install(weights)
    return model


def _weight(parts: list[tuple[Entry, Form]], shape: tuple[int, ...]) -> Weight:
    if holds_experts(shape):
        if any(entry.shape[0] != shape[0] for entry, _ in parts):
            raise BrokenFile(f"{parts[0][1].name} is not of the size that its header's settings call for")
        return Experts.of(
            [
                _weight([(_expert(entry, number), form) for entry, form in parts], shape[1:])
                for number in range(shape[0])
            ]
        )
    shape = (shape[0] // len(parts), *shape[1:])
    for entry, form in parts:
        if (entry.shape[0], math.prod(entry.shape)) != (shape[0], math.prod(shape)):
            raise BrokenFile(f"{form.name} is not of the size that its header's settings call for")
    return Joined.of([_Written.at(entry, form, shape) for entry, form in parts])


def _expert(entry: Entry, number: int) -> Entry:
    return replace(entry, offset=entry.offset + number * entry.num_bytes // entry.shape[0], shape=entry.shape[1:])


@dataclass(frozen=True, eq=False)
class _Written(Weight):
    """A tensor in a GGUF file, decoded and converted back to transformers' form as it is read."""

    span: Span
    kind: Any
    form: Form

    @classmethod
    def at(cls, entry: Entry, form: Form, shape: tuple[int, ...]) -> "_Written":
        return cls(
            shape, Span(entry.path, entry.offset, "U8", (shape[0], entry.num_bytes // shape[0])), entry.kind, form
        )

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, stop in self._row_ranges(max_weights, multiple * self.form.head_rows):
            if self.form.row_order:
                yield start, self.read_rows(list(range(start, stop)))
            else:
                yield start, self._decoded(files.read(self.span.rows(start, stop)))

    def read_rows(self, rows: list[int]) -> torch.Tensor:
        order = self.form.row_order
        return self._decoded(files.read_rows(self.span, np.argsort(order)[rows].tolist() if order else rows))

    def _decoded(self, content: torch.Tensor) -> torch.Tensor:
        return self.form.from_gguf(encoding.decode(content, self.kind).view(-1, *self.shape[1:]))
