"""Spares a recomputed layer its last frozen product, which in most families is a quarter of its arithmetic.

A layer is run again only for the tensors that its backward pass saves. If none is saved after that product, its value
cannot reach a gradient, and zeros will do. That is watched at every use, so no family needs to be known.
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
        self.latest: object = None  # The matrix of the latest product.
        self._left_out: object = None
        self._watch = ExitStack()
        self._suits_model = True

    def recompute(self, call_layer: Callable[[], _Result], last_matrix: object) -> _Result:
        """The result has the layer's true graph, and perhaps not its values."""
        if self._suits_model:
            self._left_out = last_matrix
            try:
                with self._watch:
                    return call_layer()
            except _ValueIsNeeded:  # As by Gemma's last norm, or by the weights of experts.
                self._suits_model = False
            finally:
                self._left_out = None
        return call_layer()

    def skips(self, matrix: object) -> bool:
        """Asked before each frozen product."""
        self.latest = matrix
        if matrix is self._left_out:
            self._watch.enter_context(saved_tensors_hooks(_refuse, _same))
        return matrix is self._left_out


def unwatched() -> saved_tensors_hooks:
    """For an operation that saves nothing which came from the frozen product before it."""
    return saved_tensors_hooks(_same, _same)


def _refuse(_: torch.Tensor) -> NoReturn:
    raise _ValueIsNeeded


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
