"""What a run minimises: the loss of its rows' tokens, or the loss of a preference between two rows (DPO)."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from lowmem_ui.data.tokens import Row, RowFile
from lowmem_ui.plan.settings import Recipe
from lowmem_ui.worker.train.step import Stepper
from lowmem_ui.worker.train.team import Team

_EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Crew:
    """How work gets done: by several ranks, each in as many attempts as its memory takes."""

    team: Team = field(default_factory=Team)
    attempt: Callable[[Callable[[], Any]], Any] = lambda action: action()
    while_waiting: Callable[[], None] = lambda: None


@dataclass
class Totals:
    sums: Counter[str] = field(default_factory=Counter)
    count: int = 0  # Of what the sums run over: learned tokens, or pairs.
    tokens: int = 0
    seconds: float = 0  # Without any spent waiting for memory.

    @property
    def loss(self) -> float:
        return self.sums["loss"] / self.count

    def means(self) -> dict[str, float]:
        return {name: value / self.count for name, value in self.sums.items()}


class Objective:
    """Learns the tokens of each row."""

    def __init__(self, examples: RowFile, crew: Crew) -> None:
        self.examples, self._crew = examples, crew

    def state(self, prefix: str) -> dict[str, torch.Tensor]:
        """What belongs in a checkpoint."""
        return {}

    def measure(
        self, stepper: Stepper, numbers: Sequence[int], *, dropout_seed: list[int] | None, scale: float | None
    ) -> Totals:
        """With a scale, it also sets the gradients to that many times those of these examples' mean loss."""
        return self._added(Totals(), stepper, numbers, dropout_seed, scale)

    def measure_all(self, stepper: Stepper) -> Totals:
        totals, numbers = Totals(), range(len(self.examples))
        for first in numbers[::_EXAMPLES_AT_ONCE]:
            self._added(totals, stepper, numbers[first : first + _EXAMPLES_AT_ONCE], None, None)
        return totals

    def _added(
        self, totals: Totals, stepper: Stepper, numbers: Sequence[int], seed: list[int] | None, scale: float | None
    ) -> Totals:
        rows = list(self.examples.stream(numbers))
        self._prepare(totals, stepper, rows)
        count, own = self._count(rows), self._crew.team.share(rows, self.examples.rows_each)
        sums = self._timed(totals, partial(self._sums, stepper, own, seed, scale and scale / count))
        gradients = [state.gradients for state in stepper.adapter.layers] if scale else []
        started = time.monotonic()
        added = self._crew.team.add_up(list(sums.values()), gradients, self._crew.while_waiting)
        totals.sums.update(dict(zip(sums, added, strict=True)))
        totals.count += count
        totals.tokens += sum(len(row.input_ids) for row in rows)
        totals.seconds += time.monotonic() - started
        return totals

    def _prepare(self, totals: Totals, stepper: Stepper, rows: list[Row]) -> None:
        pass

    def _count(self, rows: list[Row]) -> int:
        return sum(row.num_learned for row in rows)

    def _sums(
        self, stepper: Stepper, rows: list[Row], seed: list[int] | None, weight: float | None
    ) -> dict[str, float]:
        return {"loss": stepper.losses(rows, seed, weight).sum().item()}

    def _timed(self, totals: Totals, action: Callable[[], Any]) -> Any:
        started, result = self._crew.attempt(lambda: (time.monotonic(), action()))
        totals.seconds += time.monotonic() - started
        return result


class Preference(Objective):
    """Each example is a chosen row and a rejected one. The reference model is the same weights with no adapter."""

    def __init__(self, examples: RowFile, crew: Crew, beta: float) -> None:
        super().__init__(examples, crew)
        self._beta = beta
        self._reference = torch.full((len(examples.lengths),), torch.nan, dtype=torch.float64)  # Each row's loss.

    def state(self, prefix: str) -> dict[str, torch.Tensor]:
        return {f"{prefix}.reference_losses": self._reference}

    def _prepare(self, totals: Totals, stepper: Stepper, rows: list[Row]) -> None:
        """The reference's losses are found when a row is first met, so the first step need not wait for them all."""
        if self._reference[_numbers(rows)].isfinite().all():
            return
        own = self._crew.team.share(rows, 2)
        with stepper.adapter.turned_off():
            found = dict(zip(_numbers(own), self._timed(totals, partial(stepper.losses, own)).tolist(), strict=True))
        added = self._crew.team.add_up([found.get(row.number, 0) for row in rows], [], self._crew.while_waiting)
        self._reference[_numbers(rows)] = torch.tensor(added, dtype=torch.float64)

    def _count(self, rows: list[Row]) -> int:
        return len(rows) // 2

    def _sums(
        self, stepper: Stepper, rows: list[Row], seed: list[int] | None, weight: float | None
    ) -> dict[str, float]:
        def margins(losses: torch.Tensor) -> torch.Tensor:
            rewards = self._beta * (self._reference[_numbers(rows)] - losses)
            return rewards[0::2] - rewards[1::2]

        def slopes(losses: torch.Tensor) -> torch.Tensor:
            """Of the pairs' weighted loss, by each row's own."""
            of_chosen = torch.sigmoid(-margins(losses)) * self._beta * (weight or 0)
            return torch.stack([of_chosen, -of_chosen], dim=1).flatten()

        found = margins(stepper.losses(rows, seed, slopes if weight else None))
        return {
            "loss": -F.logsigmoid(found).sum().item(),
            "reward_accuracy": ((found.sign() + 1) / 2).sum().item(),  # A tie, as before any training, is half right.
            "reward_margin": found.sum().item(),
        }


def objective_of(recipe: Recipe, tokens: Path, crew: Crew) -> Objective:
    examples = RowFile(tokens, recipe.rows_each)
    examples.hold_copy()
    return Preference(examples, crew, recipe.dpo_beta) if recipe.method == "dpo" else Objective(examples, crew)


def _numbers(rows: Sequence[Row]) -> list[int]:
    return [row.number for row in rows]
