"""One pass of many rows through a model, with no padding. Only attention and recurrent layers tell the rows apart."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from lowmem_ui.worker import compat
from lowmem_ui.worker.generate.adapters import Adapters, Span, forward_replaced
from lowmem_ui.worker.generate.attention import Attention, Feed
from lowmem_ui.worker.generate.cache import Cache
from lowmem_ui.worker.model.as_stored import quickest_kernels

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class Passes:
    def __init__(self, module: Any, layers: nn.Module, adapters: Adapters, device: Any, *, is_eager: bool) -> None:
        self._module, self.adapters, self._device, self._is_eager = module, adapters, device, is_eager
        self._config = module.config.get_text_config()
        # A convolution marks a module that carries a state from token to token, such as linear attention.
        self._recurrent = [each for each in layers.modules() if any(type(c) is nn.Conv1d for c in each.children())]
        self._windows: set[int | None] = set()
        self._feeds: Sequence[Feed] = ()

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def new_state(self) -> Any:
        return DynamicCache(config=self._config) if self._recurrent else None

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Make the model fit for `logits` within this context, and leave it as it was."""
        with contextlib.ExitStack() as stack:
            for module in self._recurrent:
                name = next(each for each in inspect.signature(module.forward).parameters if each in _CACHE_ARGUMENTS)
                stack.enter_context(forward_replaced(module, partial(self._row_by_row, module.forward, name)))
            yield

    def logits(self, feeds: Sequence[Feed], cache: Cache) -> torch.Tensor:
        """Return the logits that the feeds ask for, in their order. Feeds with one adapter should be neighbours."""
        self._feeds = feeds
        ends = list(itertools.accumulate(len(feed.tokens) for feed in feeds))
        wanted = [at for feed, end in zip(feeds, ends, strict=True) for at in range(end - feed.num_logits, end)]
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [at for feed in feeds for at in range(len(feed.slots) - len(feed.tokens), len(feed.slots))]
        attention = Attention(feeds, cache, self._windows, self._device, is_eager=self._is_eager)
        kernels = quickest_kernels(len(tokens))
        with kernels, compat.attending_by(attention, self._config), self.adapters.only(feeds[0].adapter):
            if feeds[0].adapter != feeds[-1].adapter:
                self.adapters.spans = list(_spans(feeds))
            logits: torch.Tensor = self._module(
                input_ids=torch.tensor([tokens]).to(self._device),
                position_ids=torch.tensor([positions]).to(self._device),
                logits_to_keep=torch.tensor(wanted or [0]).to(self._device),
                use_cache=False,
            ).logits[0]
        if len(logits) != max(len(wanted), 1):
            raise NotImplementedError("This family computes the logits of every token.")
        return logits[: len(wanted)]

    def _row_by_row(self, forward: Callable[..., Any], cache_argument: str, hidden_states: Any, **options: Any) -> Any:
        outputs, parts = [], hidden_states.split([len(feed.tokens) for feed in self._feeds], 1)
        for feed, part in zip(self._feeds, parts, strict=True):
            with self.adapters.only(feed.adapter) if self.adapters.can_mix else contextlib.nullcontext():
                outputs.append(forward(part, **options | {cache_argument: feed.state}))
        return torch.cat(outputs, 1)


def _spans(feeds: Sequence[Feed]) -> Iterator[Span]:
    start = 0
    for adapter, own in itertools.groupby(feeds, lambda feed: feed.adapter):
        stop = start + sum(len(feed.tokens) for feed in own)
        if adapter:
            yield adapter, slice(start, stop)
        start = stop
