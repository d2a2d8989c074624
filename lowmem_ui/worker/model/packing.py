"""Rows with no padding, and with a prefix that they share computed once.

Only attention mixes tokens. So a packed micro-batch goes through a layer as so many rows of one token, each with its
own position, and is gathered into its real rows for attention alone. No mask over all its tokens is ever made.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from lowmem_ui.worker import compat


class Packing:
    """The tokens are the prefix, then the rest of each row in turn."""

    def __init__(self, lengths: Sequence[int], prefix: int, device: torch.device) -> None:
        self._prefix = prefix
        rests = [length - prefix for length in lengths]
        own = (prefix + torch.arange(sum(rests))).split(rests)
        self.places = [torch.cat([torch.arange(prefix), rest]) for rest in own]  # Of each row's tokens.
        self.position_ids = self.packed([torch.arange(length) for length in lengths]).to(device)
        # Padding is on the right, where only other padding can see it, so any token will do for it.
        self._keys = pad_sequence(self.places, batch_first=True).to(device)
        self._queries = self._keys[:, prefix:].contiguous()
        self._real = (torch.arange(max(rests)) < torch.tensor(rests)[:, None]).flatten().nonzero()[:, 0].to(device)
        self._mask = (
            torch.ones(1, 1, max(rests), max(lengths), dtype=torch.bool).tril(prefix).to(device) if prefix else None
        )

    def packed(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """One value for each token of each row, as a column."""
        return torch.cat([rows[0][: self._prefix], *(row[self._prefix :] for row in rows)])[:, None]

    def attend(self, attention: Callable[..., torch.Tensor], *states: torch.Tensor) -> torch.Tensor:
        """`states` are the queries, keys and values: tokens x heads x 1 x size."""
        query, key, value = (each.squeeze(2) for each in states)
        rows = attention(
            _gathered(query, self._queries), _gathered(key, self._keys), _gathered(value, self._keys), self._mask
        )
        output = rows.flatten(0, 1).index_select(0, self._real)
        if self._prefix:
            # Copies, since autograd would keep all that a view looks into.
            parts = (each[None, : self._prefix].clone().transpose(1, 2) for each in (query, key, value))
            opening = attention(*parts, None)
            output = torch.cat([opening[0], output])
        return output[:, None]


def _gathered(tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return tokens.index_select(0, places.flatten()).view(*places.shape, *tokens.shape[1:]).transpose(1, 2)


def _attention(
    stock: Callable[..., Any], module: Any, *arguments: Any, packing: Packing | None = None, **options: Any
) -> Any:
    """transformers' own, unless the layer was called with a packing."""
    if packing is None:
        return stock(module, *arguments, **options)
    options.pop("attention_mask", None)
    return packing.attend(lambda *rows: stock(module, *rows, **options)[0], *arguments[:3]), None


def allow_packing() -> None:
    compat.wrap_attention(lambda stock: partial(_attention, stock))
