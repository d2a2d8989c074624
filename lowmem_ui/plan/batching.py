"""How a step's rows are shared among ranks, and grouped into waves of micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowmem_ui.models.facts import ModelFacts

_LONGEST_PACKED_ROW = 2048  # A longer row is a micro-batch's worth by itself.
_LEAST_SAVING = 0.05  # Of tokens, for which packing, or the mask that a shared prefix needs, pays.
# A row joins a micro-batch only if it fills this much of its place. In a packed one, only attention pads it.
_LEAST_FILL = {"padded": 0.8, "packed": 0.3}

Group = list[int]  # Positions in a list of lengths, longest first.


@dataclass(frozen=True)
class Batching:
    rope_threshold: int | None = None  # Rows on either side of it get other position encodings.
    packs_up_to: int = 0  # The longest row that may be packed.
    shared_prefix: int = 0  # The tokens with which every row begins, if they may be computed once.

    @classmethod
    def of(cls, facts: ModelFacts, *, may_pack: bool, shared_prefix: int, has_dropout: bool) -> "Batching":
        """Packed attention knows no window, and dropout gives each row's prefix a mask of its own."""
        longest = min(_LONGEST_PACKED_ROW, (facts.sliding_window or 2**31) - 1)
        may_pack &= not facts.eager_attention
        return cls(facts.rope_threshold, longest * may_pack, shared_prefix * (may_pack and not has_dropout))

    def prefix(self, lengths: Sequence[int]) -> int | None:
        """How many first tokens a micro-batch of such rows computes once. None if it is better padded."""
        if max(lengths) > self.packs_up_to:
            return None
        shared = min(self.shared_prefix, min(lengths) - 1)
        shared *= (len(lengths) - 1) * shared >= _LEAST_SAVING * sum(lengths)
        packed = sum(lengths) - (len(lengths) - 1) * shared
        return shared if packed <= (1 - _LEAST_SAVING) * len(lengths) * max(lengths) else None

    def tokens(self, lengths: Sequence[int], group: Group) -> int:
        """How many pass through a layer for this micro-batch."""
        own = [lengths[row] for row in group]
        prefix = self.prefix(own)
        return len(own) * max(own) if prefix is None else sum(own) - (len(own) - 1) * prefix

    def micro_batches(self, lengths: Sequence[int], max_tokens: int) -> list[Group]:
        groups: list[Group] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            if (
                groups
                and self._may_join(lengths, groups[-1], row)
                and self.tokens(lengths, [*groups[-1], row]) <= max_tokens
            ):
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def waves(self, lengths: Sequence[int], wave_tokens: int, micro_batch_tokens: int) -> list[list[Group]]:
        """A row longer than the limits goes alone."""
        result: list[list[Group]] = []
        room = 0
        for group in self.micro_batches(lengths, min(micro_batch_tokens, wave_tokens)):
            tokens = self.tokens(lengths, group)
            if tokens > room:
                result.append([])
                room = wave_tokens
            result[-1].append(group)
            room -= tokens
        return result

    def _may_join(self, lengths: Sequence[int], group: Group, row: int) -> bool:
        width = lengths[group[0]]
        straddles = self.rope_threshold is not None and lengths[row] <= self.rope_threshold < width
        return (
            not straddles and lengths[row] >= _LEAST_FILL["packed" if width <= self.packs_up_to else "padded"] * width
        )


def shares(lengths: Sequence[int], num_ranks: int) -> list[Group]:
    """Each rank's rows. The next longest goes to the rank with the fewest tokens."""
    result: list[Group] = [[] for _ in range(num_ranks)]
    loads = [0] * num_ranks
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        rank = loads.index(min(loads))
        result[rank].append(row)
        loads[rank] += lengths[row]
    return [sorted(share) for share in result]
