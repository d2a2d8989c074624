"""The data-parallel ranks of a run. Each computes its share of a step, retrying alone; then they sum gradients once.

Rank 0 leads: only it saves, reports and answers requests. The sums go over gloo, which takes no VRAM and also runs on
Windows. They are small beside a step's arithmetic, since only the adapter has gradients.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lowmem_ui.data.tokens.rows import Row
from lowmem_ui.plan.batching import shares

_PATIENCE = timedelta(days=30)  # A rank may wait long for memory, and a dead one is noticed at once.
_POLL_SECONDS = 0.002
_T = TypeVar("_T")


class RankLost(Exception):
    """Another rank's process has ended. Nothing has been changed since the last whole step."""


class RankGroup:
    """A group of just one rank, and the base class of larger groups."""

    rank, size, local_size = 0, 1, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: Sequence[Row], rows_each: int) -> list[Row]:
        """Return this rank's share of the rows. The rows of one example stay together."""
        examples = [rows[start : start + rows_each] for start in range(0, len(rows), rows_each)]
        lengths = [sum(len(row.input_ids) for row in example) for example in examples]
        return [row for place in shares(lengths, self.size)[self.rank] for row in examples[place]]

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value, the leader's first."""
        return [value]

    def add_up(
        self, values: list[float], tensors: Iterable[torch.Tensor], while_waiting: Callable[[], None]
    ) -> list[float]:
        """Wait for every rank, sum `tensors` over the ranks in place, and return the sums of `values`."""
        return values

    def broadcast(self, tensors: Iterable[torch.Tensor], while_waiting: Callable[[], None]) -> None:
        """Overwrite `tensors` with the leader's values."""

    def close(self) -> None:
        pass


class GlooRankGroup(RankGroup):
    def __init__(self, store: str | None) -> None:
        """Join the group through the file `store` from our supervisor, or else as `accelerate launch` has set up."""
        from accelerate import PartialState

        if store:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            meeting = dist.FileStore(store, size)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=meeting, rank=rank, world_size=size, timeout=_PATIENCE)
        state = PartialState(cpu=True, backend="gloo", timeout=_PATIENCE)
        self.rank, self.size = state.process_index, state.num_processes
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def gather(self, value: _T) -> list[_T]:
        values: list[Any] = [None] * self.size
        with _raising_rank_lost():
            dist.all_gather_object(values, value)
        return values

    def add_up(
        self, values: list[float], tensors: Iterable[torch.Tensor], while_waiting: Callable[[], None]
    ) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        with _raising_rank_lost():
            work = dist.all_reduce(total, async_op=True)
        while not work.is_completed():
            while_waiting()
            time.sleep(_POLL_SECONDS)
        with _raising_rank_lost():
            work.wait()
        _through_ram(tensors, dist.all_reduce)
        return total.tolist()

    def broadcast(self, tensors: Iterable[torch.Tensor], while_waiting: Callable[[], None]) -> None:
        self.add_up([0], [], while_waiting)
        _through_ram(tensors, lambda tensor: dist.broadcast(tensor, 0))

    def close(self) -> None:
        """Wait for every rank, so that none exits while another still has something to receive."""
        with contextlib.suppress(RuntimeError):
            dist.barrier()


def _through_ram(tensors: Iterable[torch.Tensor], exchange: Callable[[torch.Tensor], object]) -> None:
    for tensor in tensors:
        in_ram = tensor.cpu()
        with _raising_rank_lost():
            exchange(in_ram)
        tensor.copy_(in_ram)


@contextlib.contextmanager
def _raising_rank_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(str(error)) from None
