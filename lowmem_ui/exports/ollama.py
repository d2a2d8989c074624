"""Handing a GGUF export to the Ollama on this machine."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.words import duration_in_words

_ANSWER_SECONDS = 60  # On Windows and macOS the command may first have to start Ollama's app.
_SLOWEST_BYTES_PER_SECOND = 5e6  # Ollama hashes a model and then copies it, perhaps from a memory stick.


def is_installed() -> bool:
    return shutil.which("ollama") is not None


def name_for(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:80] or "fine-tune"


def require_usable(name: str) -> None:
    if not is_installed():
        raise InputError("Ollama is not installed, or not on PATH. Get it from ollama.com, and try again.")
    if not re.fullmatch(r"\w[\w.:/-]*", name, re.ASCII):
        raise InputError(f"Ollama takes only letters, digits, dots and dashes in a name. Try {name_for(name)}.")
    if _run(["list"], _ANSWER_SECONDS).returncode:
        raise InputError("Ollama is not running. Start its app, or run `ollama serve`, and try again.")


def add(folder: Path, name: str) -> None:
    if not (folder / "Modelfile").exists():
        raise InputError(f"{folder} is not a GGUF export, which is what Ollama takes. Export with --to gguf.")
    require_usable(name)
    seconds = _ANSWER_SECONDS + sum(path.stat().st_size for path in folder.glob("*.gguf")) / _SLOWEST_BYTES_PER_SECOND
    try:
        result = _run(["create", name, "--file", str(folder / "Modelfile")], seconds)
    except JobError as error:
        raise JobError(f"{error} The export is safe in {folder}.") from None
    if result.returncode:
        cause = result.stderr.rpartition("Error: ")[2].strip()[-300:]
        raise JobError(f"Ollama did not take the model ({cause}). The export is safe in {folder}.")


def _run(arguments: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    """Through a file: on Windows the command may start Ollama's app, which would hold a pipe open until it quits."""
    command = [shutil.which("ollama") or "ollama", *arguments]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        try:
            code = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            raise JobError(
                f"Ollama did not answer within {duration_in_words(seconds)}. Quit it, start it again, and try again."
            ) from None
        errors.seek(0)
        return subprocess.CompletedProcess(command, code, stderr=errors.read())
