"""A layout: the memory settings in force. It decides where and how fast a step runs, never what it learns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

Pool = Literal["vram", "ram"]
Home = Literal[Pool, "disk"]
HOMES: tuple[Home, ...] = ("vram", "ram", "disk")
_LEAST_FILL = 0.8  # A row joins a micro-batch only if no more than a fifth of its place would be padding.


@dataclass(frozen=True)
class Layout:
    homes: tuple[Home, ...]  # Of each layer's frozen weights.
    head_home: Home
    adapter_home: Pool  # Of the adapter, its gradients and AdamW's state.
    inputs_home: Pool  # Of the layers' inputs, which wait for the backward pass.
    wave_tokens: int  # The most that pass through a layer before the next layer's turn, padding included.
    micro_batch_tokens: int  # The most that pass through it at once.
    kept_layers: int  # How many of the top layers keep their graph and so need no recomputation.
    block_weights: int  # The most frozen weights that exist in the compute type at once.
    logit_block: int  # The most logits that exist at once.
    read_ahead: bool
    snapshot: bool  # Whether there is room to copy the state in RAM, and save the copy while training goes on.

    def split(self) -> dict[Home, int]:
        return {home: self.homes.count(home) for home in HOMES}


@cache
def spread_homes(num_layers: int, in_vram: int, in_ram: int) -> tuple[Home, ...]:
    """Mix the homes evenly, so that each fetch hides behind resident layers' work.

    Layers are ranked in bit-reversed order, so one more resident layer moves only that layer.
    """
    order = sorted(range(num_layers), key=lambda index: f"{index:016b}"[::-1])
    rank = {index: place for place, index in enumerate(order)}
    return tuple(
        "vram" if rank[i] < in_vram else "ram" if rank[i] < in_vram + in_ram else "disk" for i in range(num_layers)
    )


def micro_batches(lengths: Sequence[int], max_tokens: int, rope_threshold: int | None) -> list[list[int]]:
    """Group rows of like length, longest first. Returns positions in `lengths`."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        width = lengths[groups[-1][0]] if groups else 0
        straddles = rope_threshold is not None and lengths[row] <= rope_threshold < width
        if (
            groups
            and (len(groups[-1]) + 1) * width <= max_tokens
            and lengths[row] >= _LEAST_FILL * width
            and not straddles
        ):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def padded_tokens(lengths: Sequence[int], micro_batch: list[int]) -> int:
    return len(micro_batch) * lengths[micro_batch[0]]


def waves(lengths: Sequence[int], layout: Layout, rope_threshold: int | None) -> list[list[list[int]]]:
    """A step's rows as waves of micro-batches. A row longer than the layout allows goes alone."""
    result: list[list[list[int]]] = []
    room = 0
    for micro_batch in micro_batches(lengths, min(layout.micro_batch_tokens, layout.wave_tokens), rope_threshold):
        tokens = padded_tokens(lengths, micro_batch)
        if tokens > room:
            result.append([])
            room = layout.wave_tokens
        result[-1].append(micro_batch)
        room -= tokens
    return result
