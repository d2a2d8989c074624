"""Proves on a tiny copy of a model that the batch gives the logits of stock `generate`."""

import contextlib
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from lowmem_ui import folders
from lowmem_ui.failures import lacking_memory
from lowmem_ui.plan.layout import BatchLimits
from lowmem_ui.version import VERSION
from lowmem_ui.worker.device import HOST
from lowmem_ui.worker.generate.adapters import Adapters
from lowmem_ui.worker.generate.batch import Batch
from lowmem_ui.worker.generate.passes import Passes
from lowmem_ui.worker.generate.plain import stock_options
from lowmem_ui.worker.generate.rows import Row, Sampling
from lowmem_ui.worker.model.shrink import VOCAB_SIZE, WINDOW, random_model, tiny_config

_TOLERANCE = 2e-3
_NUM_NEW = 3
# Long prompts take two passes, and the last row joins when the others have begun.
_LIMITS = BatchLimits(rows=2, cached_tokens=8 * WINDOW, pass_tokens=WINDOW + 3)
_failed: set[Path] = set()  # A failure may have a passing cause, so only this process remembers it.


def can_batch(config: Any, stack_name: str, *, is_eager: bool) -> bool:
    """Whether this model may take the batch. The verdict is kept until the config or a library changes."""
    subject = (config.to_json_string(use_diff=False), is_eager, VERSION, transformers.__version__, torch.__version__)
    kept = folders.cache() / "generation" / hashlib.sha256(repr(subject).encode()).hexdigest()[:32]
    if kept in _failed or kept.exists():
        return kept not in _failed
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            is_exact = error_of(random_model(tiny_config(config)), stack_name, is_eager=is_eager) < _TOLERANCE
    except Exception as error:  # A family's own code may raise anything.
        if lacking_memory(error):
            raise
        is_exact = False
    if not is_exact:
        _failed.add(kept)
        return False
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.touch()
    return True


@dataclass(frozen=True)
class _Recording(Sampling):
    logits: dict[tuple[int, ...], list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))

    def choose(self, logits: torch.Tensor, histories: Callable[[], list[list[int]]]) -> list[int]:
        for history, row in zip(histories(), logits, strict=True):
            self.logits[tuple(history)].append(row)
        return super().choose(logits, histories)


def error_of(model: Any, stack_name: str, *, is_eager: bool) -> float:
    """Return the largest relative difference between the batch's logits and those of stock `generate`."""
    tokens = torch.randint(3, VOCAB_SIZE, (4 * WINDOW,)).tolist()
    prompts = [tokens[: 2 * WINDOW - 1], tokens[-3:], tokens[:5] + tokens[2 * WINDOW : 3 * WINDOW]]
    passes = Passes(model, model.get_submodule(stack_name), Adapters(model), HOST, is_eager=is_eager)
    batch, recording = Batch(passes, _LIMITS, torch.float32), _Recording([])
    batch.waiting += [Row(prompt, _NUM_NEW, reusable=5 * (len(prompt) > 5)) for prompt in prompts]
    with passes.in_place():
        while batch.rows:
            batch.advance(recording)
    errors = []
    for prompt in prompts:
        inputs, options = torch.tensor([prompt]), {"output_logits": True, "return_dict_in_generate": True}
        stock = model.generate(inputs, attention_mask=torch.ones_like(inputs), **stock_options(_NUM_NEW, **options))
        for count, expected in enumerate(stock.logits):
            # After a tie, the two may have taken different tokens, and then there is nothing to compare.
            found = recording.logits[tuple(stock.sequences[0, : len(prompt) + count].tolist())]
            errors += [(each - expected[0]).norm() / expected.norm() for each in found]
    return float(torch.stack(errors).nan_to_num(nan=1.0).max())
