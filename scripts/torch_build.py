"""Which build of torch suits this machine. Runs before anything is installed, on any Python that a user may have."""

from __future__ import annotations

import shutil
import subprocess
from typing import NamedTuple

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
_INDEX = "https://download.pytorch.org/whl/"
CPU_INDEX = _INDEX + "cpu"
_PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Windows", "AMD64"), ("Darwin", "arm64")}


class Unsupported(Exception):
    """torch has no build for this machine. The message says what would help."""


class Card(NamedTuple):
    capability: float
    driver: int


def require_supported(python: tuple[int, int], system: str, machine: str) -> None:
    if not OLDEST_PYTHON <= python <= NEWEST_PYTHON:
        have, oldest, newest = (".".join(map(str, version)) for version in (python, OLDEST_PYTHON, NEWEST_PYTHON))
        reason = "lowmem_ui needs a newer one" if python < OLDEST_PYTHON else "torch has no build for it yet"
        raise Unsupported(
            f"This is Python {have}, and {reason}. "
            f"Install a Python from {oldest} to {newest} (python.org/downloads) and run this again with it."
        )
    if (system, machine) not in _PLATFORMS:
        raise Unsupported(
            f"torch has no build for {system} on {machine}. It needs 64-bit Linux, 64-bit Python on an Intel or AMD "
            "Windows PC, or a Mac with Apple silicon and a Python built for it."
        )


def find_card() -> Card | None:
    """The NVIDIA card that decides the build, as its driver reports it."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, encoding="ascii", timeout=60, check=True).stdout
        rows = [line.split(",") for line in output.splitlines() if line.strip()]
        return deciding([Card(float(capability), int(driver.split(".")[0])) for capability, driver in rows])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def deciding(cards: list[Card]) -> Card:
    """The oldest that torch knows, since its build serves the newer ones too, up to but not the RTX 50 series."""
    known = [card for card in cards if card.capability >= 5]
    return min(known) if known and max(known).capability < 10 else max(cards)


def choose_index(system: str, card: Card | None) -> tuple[str | None, str]:
    """PyTorch's own index to install from, or None for pip's usual one, and the reason in words."""
    without_cuda = CPU_INDEX if system == "Linux" else None  # There, the usual build brings 4 GB of CUDA.
    if card is None:
        return without_cuda, "no NVIDIA card was found, so the CPU will train"
    if card.capability >= 7.5 and card.driver >= 580:
        # The usual index has CUDA 13 on Linux, and no CUDA at all on Windows.
        return _INDEX + "cu130" if system == "Windows" else None, "with CUDA 13"
    if card.capability >= 10:
        raise Unsupported(f"This card needs NVIDIA driver 580 or newer, and has {card.driver}. Update the driver.")
    if card.capability >= 5 and card.driver >= 528:
        return _INDEX + "cu126", "with CUDA 12.6, which suits this card and driver"
    return without_cuda, "the NVIDIA card or its driver is too old for torch, so the CPU will train"
