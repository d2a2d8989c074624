"""One tensor of a GGUF that is being written: merged weights, put into llama.cpp's form and type."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import torch

from lowmem_ui.worker.export.merged import MergedWeight
from lowmem_ui.worker.export.pipe import Pipe
from lowmem_ui.worker.export.rounding import Noise
from lowmem_ui.worker.export.writing import Piece
from lowmem_ui.worker.gguf import encoding, grids
from lowmem_ui.worker.gguf.forms import Form
from lowmem_ui.worker.gguf.stored import Packed
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.stored import InFile

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
# Gives the mean square of each input of the matrices, by key. It is asked for only when a K-quant is written.
Importance = Callable[[], Mapping[str, torch.Tensor]]


def padding(num_bytes: int) -> bytes:
    return bytes(-num_bytes % gguf.GGUF_DEFAULT_ALIGNMENT)


@dataclass(frozen=True)
class GgufTensor:
    weights: list[MergedWeight]  # A single weight, one for each of a layer's experts, or those that are fused.
    form: Form  # A weight that came from a GGUF keeps the form that it had there.
    shape: tuple[int, ...]
    kind: Any

    @property
    def num_bytes(self) -> int:
        return encoding.size_of(self.shape, self.kind)

    def piece(self, pipe: Pipe, importance: Importance) -> Piece:
        return Piece(self.num_bytes + len(padding(self.num_bytes)), partial(self._chunks, pipe, importance))

    def _chunks(self, pipe: Pipe, importance: Importance) -> Iterator[bytes | memoryview]:
        for weight in self.weights:
            form = weight.original.form if isinstance(weight.original, Packed) else self.form
            encode, order = self._encoder(weight, form, importance), form.row_order
            blocks = weight.blocks(pipe, encode, form.head_rows, stored_as=grids.FLOATS.get(self.kind))
            # Rows are encoded independently, so they are reordered afterwards, when the matrix is at its smallest.
            if order:
                rows = torch.cat(list(blocks)).view(len(order), -1)
                yield from (files.raw_bytes(rows[number]) for number in order)
            else:
                yield from map(files.raw_bytes, blocks)
        yield padding(self.num_bytes)

    def _encoder(
        self, weight: MergedWeight, form: Form, importance: Importance
    ) -> Callable[[int, torch.Tensor], torch.Tensor]:
        """Return the function that encodes a block of the weight's rows.

        Weights that came from a grid would fall back onto it if they were rounded to the nearest, and the update with
        them. So they keep their grid, or get a finer one that holds it, and their codes are rounded at random.
        """
        source, kind = weight.start, self.kind
        if isinstance(source, Packed) and source.is_quantised and (grids.nests(source.kind, kind) or kind == _Q8_0):
            noise = Noise(form.name, weight.shape)

            def move(first: int, rows: torch.Tensor) -> torch.Tensor:
                values = _formed(rows, form)
                if grids.nests(source.kind, kind):
                    content = source.packed_rows(InFile(source.spans["weight"]), first, first + len(rows))
                    content = grids.nested(content, source.kind, kind)
                else:  # A fresh Q8_0 is fine enough for the added noise to cost nothing.
                    content = encoding.encode(values, kind)
                return grids.moved(content.to(rows.device), kind, values, noise.fractions(rows, first)).cpu()

            return move
        squares = importance().get(weight.key) if self.kind in encoding.K_QUANTS else None
        if squares is not None and form.column_order:
            squares = squares[list(form.column_order)]
        return lambda _, rows: encoding.encode(_formed(rows, form), kind, squares).cpu()


def _formed(rows: torch.Tensor, form: Form) -> torch.Tensor:
    return form.to_gguf(rows.flatten(0, 1) if rows.dim() > 2 else rows)
