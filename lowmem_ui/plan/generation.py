"""What generating text holds in memory besides the weights, mirroring worker/generate/. It needs no gradients."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lowmem_ui.hardware.devices.kind import DeviceKind
from lowmem_ui.models.facts import ModelFacts
from lowmem_ui.plan.layout import BatchLimits

KEYS_AT_ONCE = 1024  # The most cached tokens that are gathered for one call of attention, unless one row has more.
KEPT_STATES = 4  # How many copies of the recurrent layers' state are kept for later rows to begin from.
MOST_GUESSES = 4  # The most guessed tokens in a pass.
_LEAST_PASS_TOKENS = 16


@dataclass(frozen=True)
class CacheCost:
    token_bytes: int
    state_bytes: int  # What the recurrent layers remember of each row.
    is_plain: bool = False  # Whether stock `generate` does the work, a row at a time and its prompt in one pass.


@dataclass(frozen=True)
class Demand:
    """The rows that are to be answered. A row's length includes the longest answer that it may get."""

    num_rows: int
    longest: int
    usual_prompt: int  # Without any beginning that all prompts share.
    answer_tokens: int
    cost: CacheCost
    adapter_bytes: int = 0
    repeated: int = 0  # The shared beginning is cached again for each further adapter, in this many tokens.

    def candidates(self, device: DeviceKind) -> Iterator[BatchLimits]:
        """Yield the limits to choose from, the roomiest first."""
        most_rows = 1 if self.cost.is_plain else min(self.num_rows, device.most_generated_rows)
        counts = dict.fromkeys(math.ceil(most_rows * 0.85**power) for power in range(48))
        for rows, share in itertools.product(counts, (1, 4, 16, 64)):
            cached = self.longest + (rows - 1) * (self.usual_prompt + self.answer_tokens) + (rows > 1) * self.repeated
            least = max(rows, self.longest if self.cost.is_plain else _LEAST_PASS_TOKENS)
            yield BatchLimits(rows, cached, max(min(device.largest_micro_batch // share, cached), least))

    def num_passes(self, limits: BatchLimits) -> float:
        return self.num_rows * (self.answer_tokens / limits.rows + self.usual_prompt / limits.pass_tokens)


def batch_bytes(facts: ModelFacts, value_bytes: int, demand: Demand, limits: BatchLimits) -> int:
    """Return the size of the cache, and the peak of one pass."""
    cost, tokens = demand.cost, limits.pass_tokens
    cache = limits.cached_tokens * cost.token_bytes + (limits.rows + KEPT_STATES) * cost.state_bytes
    flowing = tokens * (4 * facts.hidden_size + facts.side_width) * value_bytes
    feed_forward = tokens * (3 * max(facts.widths) * value_bytes + 48 * facts.recurrent_width)
    keys = max(demand.longest, min(KEYS_AT_ONCE, limits.rows * demand.longest))
    gathered = keys * (cost.token_bytes // facts.num_layers + 4 * facts.attention_width * value_bytes)
    # The mask is a byte for each pair of tokens, and then a float. Eager attention also holds every head's scores.
    pairs = min(tokens, demand.longest) * keys * (3 + value_bytes + facts.eager_attention * facts.num_heads * 12)
    attending = gathered + pairs + 5 * tokens * facts.attention_width * value_bytes
    logits = (limits.rows + MOST_GUESSES) * facts.vocab_size * 16
    return cache + flowing + max(feed_forward, attending, logits)
