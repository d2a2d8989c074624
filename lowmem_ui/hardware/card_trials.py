"""Caches what a worker found when it tested a card, so that the plan can predict what the next worker will do."""

import contextlib
import hashlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lowmem_ui import folders, system
from lowmem_ui.hardware.devices.kind import Compute, DeviceReading
from lowmem_ui.hardware.libraries import library_versions

_TOLERATED_SLOWNESS = 1.25  # fp16 halves the activations, which is worth a little time.


class CardTrial(BaseModel):
    compute: Compute | None = None  # The quickest compute type, if torch can use the card.
    problem: str | None = None  # Why torch cannot use the card, if it cannot.


def quicker_type(fp16_seconds: float, fp32_seconds: float) -> Compute:
    return "fp16" if fp16_seconds <= _TOLERATED_SLOWNESS * fp32_seconds else "fp32"


def expected_compute(device: DeviceReading) -> Compute:
    return read_trial(device).compute or device.kind.likely_compute(device)


def read_trial(device: DeviceReading) -> CardTrial:
    try:
        return CardTrial.model_validate_json(_path_of(device).read_bytes())
    except (OSError, ValidationError):
        return CardTrial()


def keep_trial(device: DeviceReading, trial: CardTrial) -> None:
    if trial != read_trial(device):
        with contextlib.suppress(OSError):  # The card is then tried again next time.
            _path_of(device).parent.mkdir(parents=True, exist_ok=True)
            system.write_file(_path_of(device), trial.model_dump_json().encode())


def _path_of(device: DeviceReading) -> Path:
    """Return the trial's cache file. It depends on the torch and driver versions, as either can change the result."""
    subject = f"{device.uuid} {library_versions()['torch']} {device.kind.driver()}"
    return folders.cache() / "cards" / f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json"
