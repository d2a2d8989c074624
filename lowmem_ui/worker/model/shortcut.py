"""Skips the last frozen matrix product of a recomputed layer, which in most families is a quarter of its arithmetic.

A layer is recomputed only for the tensors that autograd saves for the backward pass. If none is saved after that
product, its value cannot affect a gradient, and zeros will do. This is checked at every use, so it suits any family.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

_Result = TypeVar("_Result")


class _ValueIsNeeded(Exception):
    pass


class Shortcut:
    def __init__(self) -> None:
        self.latest: object = None  # The matrix used in the most recent frozen product.
        self._left_out: object = None
        self._watch = ExitStack()
        self._suits_model = True

    def recompute(self, call_layer: Callable[[], _Result], last_matrix: object) -> _Result:
        """Call the layer again, skipping its product with `last_matrix` if that is safe.

        The result's autograd graph gives the right gradients, but its values may be wrong.
        """
        if self._suits_model:
            self._left_out = last_matrix
            try:
                with self._watch:
                    return call_layer()
            # A later operation saved a tensor, as Gemma's last norm and the weighting of experts do.
            except _ValueIsNeeded:
                self._suits_model = False
            finally:
                self._left_out = None
        return call_layer()

    def skips(self, matrix: object) -> bool:
        """Return whether to skip the product with `matrix`. Every frozen product calls this first."""
        self.latest = matrix
        if matrix is self._left_out:
            self._watch.enter_context(saved_tensors_hooks(_refuse, _same))
        return matrix is self._left_out


def unwatched() -> saved_tensors_hooks:
    """Return a context that exempts an operation from the check. It must save nothing made from the skipped product."""
    return saved_tensors_hooks(_same, _same)


def _refuse(_: torch.Tensor) -> NoReturn:
    raise _ValueIsNeeded


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
