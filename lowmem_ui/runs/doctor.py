"""Describes this machine and its problems, in a form suitable for a bug report."""

import platform
from pathlib import Path

from lowmem_ui import folders, proxies
from lowmem_ui.errors import JobError
from lowmem_ui.hardware import readings
from lowmem_ui.hardware.devices import ACCELERATORS, usable_accelerators
from lowmem_ui.hardware.libraries import library_versions, version_problems
from lowmem_ui.privacy import redacted
from lowmem_ui.runs.checks import PROBE, Diagnosis, ProbeRequest
from lowmem_ui.words import in_words

_LOW_DISK_BYTES = 5e9


def diagnose(tiny_model: Path | None = None) -> Diagnosis:
    """Return facts about this machine and its problems, with no token, user name or path, so they can be shared.

    If the libraries work, a tiny model is also written into the folder `tiny_model`.
    """
    ram, disk = readings.read_ram([]), readings.read_disk(folders.home())
    facts = {
        "System": platform.platform(),
        "Python": platform.python_version(),
        "RAM": f"{in_words(ram.free_bytes)} free of {in_words(ram.total_bytes)}",
        **({} if ram.free_commit_bytes is None else {"Commit limit": f"{in_words(ram.free_commit_bytes)} free"}),
        "Disk": f"{in_words(disk.free_bytes)} free of {in_words(disk.total_bytes)}",
        **{title: version for kind in ACCELERATORS for title, version in kind.driver().items()},
    }
    for index, card in enumerate(each for kind in ACCELERATORS for each in kind.present()):
        free = f"{in_words(card.free_bytes)} free" if card.is_measured else "an unknown part free"
        facts[f"Card {index}"] = (
            f"{card.name}, {free} of {in_words(card.memory.total_bytes)}" if card.memory else card.name
        )
    vram = [card.memory for card in usable_accelerators()]
    problems = [*version_problems(), readings.commit_warning(ram, vram), _network_problem()]
    if disk.free_bytes < _LOW_DISK_BYTES:
        problems.append("The disk that holds the runs is nearly full. Free some space, or move them with LOWMEM_HOME.")
    try:
        for found in PROBE.results(ProbeRequest(tiny_model=tiny_model)):
            facts |= found["facts"]
            problems += found["problems"]
    except JobError as error:
        problems.append(str(error))
    return {"facts": facts | library_versions(), "problems": [redacted(problem) for problem in problems if problem]}


def _network_problem() -> str | None:
    try:
        proxies.prepare()
    except proxies.UnusableNetworkSettings as error:
        return str(error)
    return None
