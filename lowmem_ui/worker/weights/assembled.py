"""Weights that a model sees as one tensor, but that are stored as several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowmem_ui.models.layers import experts_in, holds_experts
from lowmem_ui.worker.weights.stored import Blocks, Plain, Weight


@dataclass(frozen=True, eq=False)
class _Assembled(Weight):
    pieces: Sequence[Weight]

    @property
    def is_quantised(self) -> bool:
        return self.pieces[0].is_quantised


class Joined(_Assembled):
    """A weight made by concatenating its pieces' rows. A block never spans two pieces."""

    @classmethod
    def of(cls, pieces: Sequence[Weight]) -> Weight:
        shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
        return cls(shape, pieces) if len(pieces) > 1 else pieces[0]

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        first_row = 0
        for piece in self.pieces:
            yield from ((first_row + start, block) for start, block in piece.read_blocks(max_weights, multiple))
            first_row += piece.shape[0]

    def read_whole(self) -> torch.Tensor:
        return torch.cat([piece.read_whole() for piece in self.pieces])


class Experts(_Assembled):
    """A stack of matrices, one for each of a layer's experts."""

    @classmethod
    def of(cls, pieces: Sequence[Weight]) -> "Experts":
        return cls((len(pieces), *pieces[0].shape), pieces)

    def read_blocks(self, max_weights: int, multiple: int = 1) -> Blocks:
        for start, stop in self._row_ranges(max_weights, multiple):
            yield start, torch.stack([piece.read_whole() for piece in self.pieces[start:stop]])


def with_experts_apart(weight: Weight) -> Weight:
    """Split a plain stack of experts into one weight per expert. Any other weight is returned as it is."""
    if isinstance(weight, Plain) and holds_experts(weight.shape):
        return Experts.of([Plain.at(span) for span in experts_in(weight.spans["weight"])])
    return weight


def leaves(weight: Weight) -> Iterator[Weight]:
    """Yield the unassembled weights that this one is made of, or the weight itself if it has no pieces."""
    if isinstance(weight, _Assembled):
        for piece in weight.pieces:
            yield from leaves(piece)
    else:
        yield weight
