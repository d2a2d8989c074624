"""What this machine has and what is wrong with it, in a form fit for a bug report."""

import importlib.metadata
import os
import platform
import sys
import tomllib
from pathlib import Path
from typing import TypedDict

from packaging.requirements import Requirement

from lowmem_ui import folders, jobs
from lowmem_ui.errors import JobError
from lowmem_ui.plan import readings
from lowmem_ui.version import VERSION
from lowmem_ui.words import in_words

_LOW_DISK_BYTES = 5e9


class Diagnosis(TypedDict):
    facts: dict[str, str]
    problems: list[str]


def library_versions() -> dict[str, str]:
    versions = {"lowmem_ui": VERSION}
    for name in ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "huggingface-hub", "gradio"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def diagnose() -> Diagnosis:
    """Holds no token, user name or path, so that it can be pasted in public."""
    ram, disk, versions = readings.read_ram([]), readings.read_disk(folders.home()), library_versions()
    facts = {
        "System": platform.platform(),
        "Python": platform.python_version(),
        "RAM": f"{in_words(ram.free_bytes)} free of {in_words(ram.total_bytes)}",
        "Disk": f"{in_words(disk.free_bytes)} free of {in_words(disk.total_bytes)}",
        "NVIDIA driver": readings.driver_version() or "none",
    }
    for index, card in enumerate(readings.read_cards()):
        memory = card.memory
        facts[f"Card {index}"] = f"{card.name}, {in_words(memory.free_bytes)} free of {in_words(memory.total_bytes)}"
    problems = _version_problems()
    if disk.free_bytes < _LOW_DISK_BYTES:
        problems.append("The disk that holds the runs is nearly full. Free some space, or move them with LOWMEM_HOME.")
    try:
        for message in jobs.messages("lowmem_ui.worker.probe", {}, title="Loading torch"):
            facts["Training device"] = message.get("device") or facts["Training device"]
            problems += filter(None, [message["problem"]])
    except JobError as error:
        hint = " On Windows, install Microsoft's Visual C++ Redistributable." if "DLL" in str(error).upper() else ""
        problems.append(f"torch does not load ({str(error).splitlines()[-1]}). Reinstall it.{hint}")
    return {"facts": facts | versions, "problems": list(map(_without_paths, problems))}


def _without_paths(text: str) -> str:
    """A library's own error may name a file of it, or of the user's."""
    return text.replace(sys.prefix, "(Python)").replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def _version_problems() -> list[str]:
    problems = []
    for requirement in map(Requirement, _requirements()):
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            version = None
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            problems.append(f'{requirement.name} is {version or "missing"}. Run: pip install "{requirement}"')
    return problems


def _requirements() -> list[str]:
    project = Path(__file__).parents[2] / "pyproject.toml"
    if project.exists() and (project.parent / "app.py").exists():  # A checkout, which need not be installed.
        return list(tomllib.loads(project.read_text(encoding="utf-8"))["project"]["dependencies"])
    return [line for line in importlib.metadata.requires("lowmem-ui") or [] if "extra ==" not in line]
