"""The peak memory of a layout, from a model's facts. It follows what worker/train/step.py holds at each moment."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from lowmem_ui import system
from lowmem_ui.plan.batching import Batching, shares
from lowmem_ui.plan.facts import ModelFacts
from lowmem_ui.plan.layout import Home, Layout, Pool
from lowmem_ui.plan.readings import torch_has_cuda
from lowmem_ui.plan.schedule import Schedule
from lowmem_ui.plan.settings import Compute, Recipe

Lengths = Sequence[int] | np.ndarray  # Of all the training examples, in tokens. A preference has two.
STAGING_BYTES = 2**24  # The buffer between a file and a card.
CUDA_CONTEXT_BYTES = 600_000_000  # Until a worker has measured it.
HEAD_TOKENS_AT_ONCE = 2048
_MARGIN = 1.04  # On whatever varies with the tokens.
_STEPS_EXAMINED = 2000
_RECURRENT_BYTES = 88  # Measured: what transformers' delta rule keeps for each value, all of it in fp32.


@dataclass(frozen=True)
class Footprint:
    ram_bytes: int
    vram_bytes: int = 0

    def of(self, pool: Pool) -> int:
        return self.vram_bytes if pool == "vram" else self.ram_bytes

    def fits(self, room: "Footprint") -> bool:
        return self.ram_bytes <= room.ram_bytes and self.vram_bytes <= room.vram_bytes


@dataclass(frozen=True)
class Work:
    """All that memory depends on, apart from the layout."""

    facts: ModelFacts
    rank: int
    has_dropout: bool
    compute: Compute
    on_card: bool
    runtime: Footprint  # Python, the libraries and CUDA.
    longest_row: int
    heavy_steps: tuple[tuple[int, ...], ...]  # The lengths of a rank's rows in the steps with the most tokens.
    batching: Batching = field(default_factory=Batching)
    num_ranks: int = 1  # On this machine. They share the frozen weights that are in RAM, and nothing else.

    @property
    def device_home(self) -> Pool:
        return "vram" if self.on_card else "ram"

    @property
    def value_bytes(self) -> int:
        return 4 if self.compute == "fp32" else 2

    @property
    def state_bytes(self) -> int:
        """Of the adapter and AdamW's two moments, which is what a checkpoint holds."""
        return 12 * self.facts.adapter_weights(self.rank)

    def most_tokens(self, micro_batch_limit: int) -> tuple[int, int]:
        """The tokens of the largest micro-batch and of the largest step."""
        micro_batch = step = self.longest_row
        for lengths in self.heavy_steps:
            groups = self.batching.micro_batches(lengths, micro_batch_limit)
            sizes = [self.batching.tokens(lengths, group) for group in groups]
            micro_batch, step = max(micro_batch, *sizes), max(step, sum(sizes))
        return micro_batch, step

    @cached_property
    def gathered_values(self) -> Callable[[int], int]:
        return cache(self._gathered_values)

    def _gathered_values(self, micro_batch_limit: int) -> int:
        """What attention holds for each packed token, beyond what it would for a padded one."""
        facts, lengths, total, num_tokens = self.facts, self.heavy_steps[0], 0, 0
        for group in self.batching.micro_batches(lengths, micro_batch_limit):
            own, tokens = [lengths[row] for row in group], self.batching.tokens(lengths, group)
            num_tokens += tokens
            if (prefix := self.batching.prefix(own)) is not None:
                keys = 2 * facts.attention_width - facts.shared_head_width
                repeats = not can_share_key_heads(self.on_card, self.compute, with_mask=bool(prefix))
                total += len(own) * max(own) * (keys + repeats * facts.shared_head_width) - tokens * keys
                total += (2 * (len(own) * (max(own) - prefix) + prefix) - tokens) * facts.attention_width
        return total // num_tokens


def heavy_steps(recipe: Recipe, lengths: Lengths, num_ranks: int) -> tuple[tuple[int, ...], ...]:
    """A layout's limits are taken from these. A heavier step that was not examined only takes one more wave."""
    schedule = Schedule(recipe, len(lengths))
    steps = range(1, min(schedule.total_steps, _STEPS_EXAMINED) + 1)
    table = np.reshape(lengths, (len(lengths), -1))
    batches = (table[schedule.examples(step)] for step in steps)
    of_ranks = (
        tuple(batch[share].ravel().tolist())
        for batch in batches
        for share in shares(batch.sum(1).tolist(), num_ranks)
        if share
    )
    return tuple(heapq.nlargest(8, of_ranks, key=sum))


def runtime_footprint(*, on_card: bool, quantised: bool) -> Footprint:
    """What a worker holds before any weight, as measured with the tested versions."""
    if on_card:
        return Footprint(1_900_000_000, CUDA_CONTEXT_BYTES)
    return Footprint((800_000_000 if torch_has_cuda() else 474_000_000) + 10_000_000 * quantised)


def can_share_key_heads(on_card: bool, compute: Compute, *, with_mask: bool = False) -> bool:
    """On a card only flash attention lets heads share keys; without it torch would hold every score of every head.

    Flash needs 16 bits, no mask and a card with bf16, and torch's Windows builds lack it.
    """
    return not on_card or (compute == "bf16" and not with_mask and not system.IS_WINDOWS)


def peak(work: Work, layout: Layout) -> Footprint:
    facts, device = work.facts, work.device_home
    held: dict[Home, float] = {"vram": work.runtime.vram_bytes, "ram": work.runtime.ram_bytes, "disk": 0}
    for home, count in layout.split().items():
        held[home] += count * facts.layer_bytes
    held[layout.head_home] += facts.head_bytes
    if layout.head_home != device or layout.homes.count(device) < facts.num_layers:
        held[device] += (1 + layout.read_ahead) * facts.layer_bytes
    shared_bytes = layout.homes.count("ram") * facts.layer_bytes + (layout.head_home == "ram") * facts.head_bytes
    held["ram"] += work.on_card * STAGING_BYTES
    held[layout.adapter_home] += 16 * facts.adapter_weights(work.rank)

    hidden_bytes = layout.wave_tokens * facts.hidden_size * work.value_bytes
    held[layout.inputs_home] += shelved_bytes(work, layout)
    if layout.inputs_home == "disk":  # The input in use has been read back.
        held[device] += layout.micro_batch_tokens * facts.hidden_size * work.value_bytes
    working = hidden_bytes + _recorded_bytes(work, layout) + max(_head_bytes(work, layout), _layer_bytes(work, layout))
    held[device] += _MARGIN * (working + layout.kept_layers * kept_layer_bytes(work, layout))
    ram_bytes = shared_bytes + work.num_ranks * (held["ram"] - shared_bytes) + layout.snapshot * work.state_bytes
    return Footprint(round(ram_bytes), round(held["vram"]))


def cacheable_tokens(work: Work, layout: Layout, spare_bytes: int) -> int:
    """How many tokens generation can hold between two steps, in what a step's work takes and what is spare."""
    facts = work.facts
    of_step = _layer_bytes(work, layout) + layout.kept_layers * kept_layer_bytes(work, layout)
    of_step += (layout.inputs_home == work.device_home) * shelved_bytes(work, layout)
    decoded = 2 * _decoded_bytes(work, min(layout.block_weights, facts.largest_matrix_weights), facts.is_quantised)
    each = facts.cached_width * work.value_bytes + _graph_bytes_per_token(work, layout)
    return max(of_step + spare_bytes - decoded, 0) // each


def shelved_bytes(work: Work, layout: Layout) -> int:
    """Of the layers' inputs, which wait for the backward pass."""
    return (work.facts.num_layers - layout.kept_layers) * layout.wave_tokens * work.facts.hidden_size * work.value_bytes


def kept_layer_bytes(work: Work, layout: Layout) -> int:
    copied = layout.adapter_home != work.device_home or work.compute != "fp32"
    adapter_bytes = copied * work.value_bytes * work.facts.adapter_weights(work.rank) // work.facts.num_layers
    return layout.wave_tokens * _graph_bytes_per_token(work, layout) + adapter_bytes


def _graph_bytes_per_token(work: Work, layout: Layout) -> int:
    """What autograd keeps of one layer: each product's input or output, and each norm's input in fp32."""
    facts, size = work.facts, work.value_bytes
    values = sum(facts.widths) + (2 + (size < 4)) * facts.hidden_size + len(facts.widths) * work.rank
    values += facts.inner_size * (facts.is_gated + 3 * facts.spelled_out_activation)
    is_repeated = facts.eager_attention or not can_share_key_heads(
        work.on_card, work.compute, with_mask=_is_masked(work)
    )
    values += 2 * facts.experts_per_token * facts.hidden_size
    values += is_repeated * facts.shared_head_width
    values += work.gathered_values(layout.micro_batch_tokens)
    dropped = work.has_dropout * ((len(facts.widths) - 2) * facts.hidden_size + facts.inner_size) * (size + 1)
    scores = facts.eager_attention * facts.num_heads * work.longest_row * 8
    mask = (_is_masked(work) and not facts.eager_attention) * work.longest_row * size
    return values * size + 4 * facts.norm_width + _RECURRENT_BYTES * facts.recurrent_width + dropped + scores + mask


def _layer_bytes(work: Work, layout: Layout) -> int:
    """One micro-batch's way back through one layer: its graph, and the largest gradients that pass by."""
    facts, tokens, size = work.facts, layout.micro_batch_tokens, work.value_bytes
    # The layers that kept their graph have given it up by the time that one is recomputed.
    recomputed = 0 if layout.kept_layers else tokens * (_graph_bytes_per_token(work, layout) - facts.hidden_size * size)
    widest = tokens * max(facts.widths) * size
    block_weights = min(layout.block_weights, facts.largest_matrix_weights)
    decoded = _decoded_bytes(work, block_weights, facts.is_quantised) * (
        1 + (block_weights < facts.largest_matrix_weights)
    )
    scores = facts.eager_attention * facts.num_heads * work.longest_row * tokens * (8 if size == 4 else 10)
    passing = max(2 * widest, widest + decoded, scores - 4 * widest) + 2 * tokens * facts.hidden_size * size
    passing += tokens * work.gathered_values(tokens) * size
    return recomputed + passing + (4 + size) * facts.adapter_weights(work.rank) // facts.num_layers


def _head_bytes(work: Work, layout: Layout) -> int:
    """The final norm's graph and the loss's tallies for a whole wave, and one block of logits."""
    facts, size = work.facts, work.value_bytes
    at_once = min(layout.wave_tokens, HEAD_TOKENS_AT_ONCE)
    slice_rows = facts.layer_bytes * facts.vocab_size // facts.head_bytes
    rows = min(slice_rows, facts.vocab_size, layout.block_weights // facts.hidden_size, layout.logit_block // at_once)
    logit_bytes = (20 if size == 4 else 12) if facts.changes_logits else (4 if size == 4 else 8)
    block = _decoded_bytes(work, rows * facts.hidden_size, quantised=False)
    scoring = block + max(block * (rows < facts.vocab_size), at_once * (rows * logit_bytes + facts.hidden_size * size))
    tallies = layout.wave_tokens * facts.hidden_size * (2 * size + 4 + (size < 4) * 4)
    norm_gradient = layout.micro_batch_tokens * facts.hidden_size * 12
    return tallies + max(scoring, norm_gradient)


def _decoded_bytes(work: Work, num_weights: int, quantised: bool) -> int:
    decoded_type = work.facts.decoded_type if quantised else work.facts.float_type
    own_bytes = quantised * (4 if decoded_type == "fp32" else 2)
    return num_weights * (own_bytes + (decoded_type != work.compute) * work.value_bytes)


def _recorded_bytes(work: Work, layout: Layout) -> int:
    """Masks, position encodings and side inputs, which each micro-batch keeps for all its layers."""
    positions = (2 * work.facts.hidden_size // work.facts.num_heads + work.facts.side_width) * work.value_bytes
    mask = work.longest_row * (2 * work.value_bytes if work.facts.eager_attention else _is_masked(work))
    return layout.wave_tokens * (positions + mask)


def _is_masked(work: Work) -> bool:
    return work.facts.sliding_window is not None and work.longest_row >= work.facts.sliding_window
