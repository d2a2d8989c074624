"""Which build of torch suits this machine's card and driver, and how to ask pip for it."""

import os
import shutil
import subprocess
from typing import NamedTuple

from scripts.supported import Unsupported

_INDEX = "https://download.pytorch.org/whl"


class Card(NamedTuple):
    capability: float
    driver: int


class DriverSilent(Exception):
    """NVIDIA's driver is installed but names no card, as between its update and the next reboot."""


def find_card() -> Card | None:
    """The NVIDIA card that decides the build, as its driver reports it."""
    program = shutil.which("nvidia-smi")
    if not program:
        return None
    query = [program, "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, encoding="ascii", timeout=60, check=True).stdout
        rows = [line.split(",") for line in output.splitlines() if line.strip()]
        return deciding([Card(float(capability), int(driver.split(".")[0])) for capability, driver in rows])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise DriverSilent from error


def deciding(cards: list[Card]) -> Card:
    """The oldest that torch knows, since its build serves the newer ones too, up to but not the RTX 50 series."""
    known = [card for card in cards if card.capability >= 5]
    return min(known) if known and max(known).capability < 10 else max(cards)


def choose(card: Card | None) -> tuple[str, str]:
    """The build, by PyTorch's name for it, and the reason in words."""
    if card is None:
        return "cpu", "no NVIDIA card was found, so the CPU will train"
    if card.capability >= 7.5 and card.driver >= 580:
        return "cu130", "with CUDA 13"
    if card.capability >= 10:
        raise Unsupported(f"This card needs NVIDIA driver 580 or newer, and has {card.driver}. Update the driver.")
    if card.capability >= 5 and card.driver >= 528:
        return "cu126", "with CUDA 12.6, which suits this card and driver"
    return "cpu", "the NVIDIA card or its driver is too old for torch, so the CPU will train"


def pip_arguments(system: str, build: str, version: str) -> list[str]:
    """Ask for torch alone, since the copies of its dependencies in PyTorch's index lag behind our pins.

    The build is named in full, or pip would be content with any other that is already installed.
    """
    if system == "Darwin":  # It has one build, whose version tested-versions.txt chooses by the age of macOS.
        return ["--no-deps", "torch"]
    if (system, build) in {("Linux", "cu130"), ("Windows", "cpu")}:  # These are the builds that PyPI has.
        return ["--no-deps", f"torch==={version}"]
    index = (os.environ.get("LOWMEM_TORCH_MIRROR") or _INDEX).rstrip("/")
    return ["--no-deps", f"torch=={version}+{build}", "--index-url", f"{index}/{build}"]
