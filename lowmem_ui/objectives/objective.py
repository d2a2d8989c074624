"""What must be said of an objective: its rows, its loss and its metrics."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from lowmem_ui.settings.schema import Recipe


@dataclass(frozen=True)
class Metric:
    name: str  # As it is stored with a run.
    label: str
    format: str = ".2f"


@dataclass(frozen=True)
class Scores:
    """What the model makes of the rows of some whole examples. Each tensor has one value for each row."""

    losses: Tensor  # The negative log-likelihood of the row's learned tokens, summed.
    reference_losses: Tensor  # The same with no adapter, if the objective asks for it.
    num_learned: Tensor


class Objective(ABC):
    """The page's process uses this too, so torch may be imported only inside `sums`."""

    name: str
    description: str  # Follows the name in the setting's help.
    takes_pairs = False  # Whether an example is a chosen row followed by a rejected one, and not a single row.
    needs_reference = False
    is_linear = False  # Whether the loss is the plain sum of the rows' losses, whose weights are known in advance.
    metrics: tuple[Metric, ...] = ()

    @property
    def rows_each(self) -> int:
        return 2 if self.takes_pairs else 1

    def count(self, num_learned: list[int]) -> int:
        """What a step's sums are divided by, given each row's learned tokens. By default that is its examples."""
        return len(num_learned) // self.rows_each

    @abstractmethod
    def sums(self, scores: Scores, recipe: Recipe) -> dict[str, Tensor]:
        """The "loss" and each metric, summed over the examples. Autograd differentiates the loss by `scores.losses`."""
