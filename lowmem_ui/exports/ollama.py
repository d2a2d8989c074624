"""Handing a GGUF export to the Ollama on this machine."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from lowmem_ui.errors import InputError, JobError


def is_installed() -> bool:
    return shutil.which("ollama") is not None


def name_for(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:80] or "fine-tune"


def require_usable(name: str) -> None:
    if not is_installed():
        raise InputError("Ollama is not installed, or not on PATH. Get it from ollama.com, and try again.")
    if not re.fullmatch(r"\w[\w.:/-]*", name, re.ASCII):
        raise InputError(f"Ollama takes only letters, digits, dots and dashes in a name. Try {name_for(name)}.")
    if _run("list").returncode:
        raise InputError("Ollama is not running. Start its app, or run `ollama serve`, and try again.")


def add(folder: Path, name: str) -> None:
    if not (folder / "Modelfile").exists():
        raise InputError(f"{folder} is not a GGUF export, which is what Ollama takes. Export with --to gguf.")
    require_usable(name)
    if (result := _run("create", name, "--file", str(folder / "Modelfile"))).returncode:
        cause = result.stderr.rpartition("Error: ")[2].strip()[-300:]
        raise JobError(f"Ollama did not take the model ({cause}). The export is safe in {folder}.")


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Through a file: on Windows the command may start Ollama's app, which would hold a pipe open until it quits."""
    command = [shutil.which("ollama") or "ollama", *arguments]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors)
        errors.seek(0)
        return subprocess.CompletedProcess(command, code, stderr=errors.read())
