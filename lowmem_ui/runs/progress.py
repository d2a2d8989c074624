"""progress.json: how far an adapter was trained, and against which weights."""

from pathlib import Path

from pydantic import BaseModel

from lowmem_ui.hardware.devices.kind import Compute
from lowmem_ui.models.base import Base
from lowmem_ui.runs.checkpoints import PROGRESS
from lowmem_ui.runs.formats import FORMAT, read_stored
from lowmem_ui.settings.schema import Quant

_SMOOTHING = 0.1


class Lowest(BaseModel):
    step: int
    loss: float


class Progress(BaseModel):
    """The data position and every random number follow from the step, so they need no state of their own."""

    format: int = FORMAT  # An adapter may travel without its run.
    base: Base
    quant: Quant
    compute: Compute
    step: int = 0
    loss_scale: float = 1.0
    steps_since_overflow: int = 0
    overflows_fp16: bool = False  # At any loss scale.
    smoothed_loss: float | None = None
    lowest: dict[str, Lowest] = {}  # So far, of the "held-out" loss and of the "smoothed".
    sampled_step: int = 0
    sample_seconds: float | None = None  # Of the longest round. None until the base has answered.

    @classmethod
    def of(cls, adapter: Path) -> "Progress":
        return read_stored(cls, adapter / PROGRESS, "Give another of the run's checkpoints.")

    def advance(self, loss: float) -> None:
        smoothed = self.smoothed_loss or loss
        self.step, self.smoothed_loss = self.step + 1, smoothed + _SMOOTHING * (loss - smoothed)

    def record_loss(self, kind: str, loss: float) -> bool:
        """Note a loss of this step."""
        is_lower = kind not in self.lowest or loss < self.lowest[kind].loss
        if is_lower:
            self.lowest[kind] = Lowest(step=self.step, loss=loss)
        return is_lower
