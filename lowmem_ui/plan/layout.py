"""A layout: the memory settings in force. It decides where and how fast a step runs, never what it learns."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

Pool = Literal["vram", "ram"]
Home = Literal[Pool, "disk"]
HOMES: tuple[Home, ...] = ("vram", "ram", "disk")


@dataclass(frozen=True)
class Layout:
    homes: tuple[Home, ...]  # Of each layer's frozen weights.
    head_home: Home
    adapter_home: Pool  # Of the adapter, its gradients and AdamW's state.
    inputs_home: Home  # Of the layers' inputs, which wait for the backward pass.
    wave_tokens: int  # The most that pass through a layer before the next layer's turn, any padding included.
    micro_batch_tokens: int  # The most that pass through it at once.
    kept_layers: int  # How many of the top layers keep their graph and so need no recomputation.
    block_weights: int  # The most frozen weights that exist in the compute type at once.
    logit_block: int  # The most logits that exist at once.
    read_ahead: bool
    snapshot: bool  # Whether there is room to copy the state in RAM, and save the copy while training goes on.

    @property
    def is_roomy(self) -> bool:
        """Every graph is kept, which happens only with as much memory again to spare."""
        return self.kept_layers == len(self.homes)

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
