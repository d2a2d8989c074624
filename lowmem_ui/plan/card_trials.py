"""What a worker found when it tried a card, kept so that the plan says what the next worker will do."""

import contextlib
import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lowmem_ui import folders, system
from lowmem_ui.plan.libraries import library_versions
from lowmem_ui.plan.readings import CardReading, driver_version
from lowmem_ui.plan.settings import Compute

_TOLERATED_SLOWNESS = 1.25  # fp16 halves the activations, which is worth a little time.


class CardTrial(BaseModel):
    compute: Compute | None = None  # The quickest type, if torch can use the card.
    problem: str | None = None  # Or else why it cannot.


def quicker_type(fp16_seconds: float, fp32_seconds: float) -> Compute:
    return "fp16" if fp16_seconds <= _TOLERATED_SLOWNESS * fp32_seconds else "fp32"


def expected_compute(card: CardReading) -> Compute:
    """Until a card without bf16 has been timed, its name decides: no GTX has the tensor cores that make fp16 quick."""
    return read_trial(card.uuid).compute or ("bf16" if card.has_bf16 else "fp32" if "GTX" in card.name else "fp16")


def read_trial(uuid: str) -> CardTrial:
    try:
        return CardTrial.model_validate_json(_path_of(uuid).read_bytes())
    except (OSError, ValidationError):
        return CardTrial()


def keep_trial(uuid: str, trial: CardTrial) -> None:
    if trial != read_trial(uuid):
        with contextlib.suppress(OSError):  # The card is then tried again next time.
            _path_of(uuid).parent.mkdir(parents=True, exist_ok=True)
            system.write_file(_path_of(uuid), trial.model_dump_json().encode())


def _path_of(uuid: str) -> Path:
    """Another torch or another driver may do better, or worse."""
    subject = f"{uuid} {library_versions()['torch']} {driver_version()}"
    return folders.cache() / "cards" / f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json"
