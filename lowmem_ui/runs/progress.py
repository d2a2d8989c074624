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
    """The lowest loss so far, and the step at which it occurred."""

    step: int
    loss: float


class Progress(BaseModel):
    """The training state saved with a checkpoint. The data position and all random numbers follow from the step."""

    format: int = FORMAT  # Stored here too, since an adapter may be copied without its run.
    base: Base
    quant: Quant
    compute: Compute
    step: int = 0
    loss_scale: float = 1.0
    steps_since_overflow: int = 0
    overflows_fp16: bool = False  # Whether the model overflows in fp16 at every loss scale.
    smoothed_loss: float | None = None
    lowest: dict[str, Lowest] = {}  # The lowest "held-out" loss and the lowest "smoothed" training loss so far.
    sampled_step: int = 0
    # The longest time taken to answer the sample prompts. None until the base model has answered them.
    sample_seconds: float | None = None

    @classmethod
    def of(cls, adapter: Path) -> "Progress":
        return read_stored(cls, adapter / PROGRESS, "Give another of the run's checkpoints.")

    def advance(self, loss: float) -> None:
        smoothed = self.smoothed_loss or loss
        self.step, self.smoothed_loss = self.step + 1, smoothed + _SMOOTHING * (loss - smoothed)

    def record_loss(self, kind: str, loss: float) -> bool:
        """Record this step's loss if it is the lowest of its kind so far, and return whether it is."""
        is_lower = kind not in self.lowest or loss < self.lowest[kind].loss
        if is_lower:
            self.lowest[kind] = Lowest(step=self.step, loss=loss)
        return is_lower
