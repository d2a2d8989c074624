"""Supervised fine-tuning: the mean loss of the learned tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lowmem_ui.objectives.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from lowmem_ui.settings.schema import Recipe


class Sft(Objective):
    name, description = "sft", "learns the answers"
    is_linear = True

    def count(self, num_learned: list[int]) -> int:
        return sum(num_learned)

    def sums(self, scores: Scores, recipe: Recipe) -> dict[str, Tensor]:
        return {"loss": scores.losses.sum()}
