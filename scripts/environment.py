"""Makes .venv and runs Python in it. Uses only the standard library, and starts on any Python that a user may have."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts import torch_build

ROOT = Path(__file__).absolute().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
_VERSIONS = ROOT / "scripts" / "tested-versions.txt"
_UNFINISHED = VENV / "unfinished"


def run(arguments: list[str]) -> int:
    """Run Python with `arguments`: this one if it has the libraries, otherwise that of .venv."""
    use_own = Path(sys.prefix) != VENV and _has_dependencies()
    command = [sys.executable if use_own else str(install()), *arguments]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if os.name != "nt":
        sys.stdout.flush()
        os.execv(command[0], command)
    try:
        return subprocess.call(command)
    except KeyboardInterrupt:
        return 130


def install(extra: str = "") -> Path:
    """Bring .venv up to date, with the tests' libraries if `extra` is "test". Returns its Python."""
    # A moved folder needs a new install too, since an environment holds absolute paths.
    wanted = hashlib.sha256(_VERSIONS.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamps = [VENV / f"installed-{name}" for name in {"app", extra or "app"}]

    def is_installed() -> bool:
        return PYTHON.exists() and all(stamp.exists() and stamp.read_text("ascii") == wanted for stamp in stamps)

    try:
        with _one_at_a_time() if not is_installed() or _UNFINISHED.exists() else contextlib.nullcontext():
            if not is_installed() or _UNFINISHED.exists():
                _install(extra)
                for stamp in stamps:
                    stamp.write_text(wanted, "ascii")
    except torch_build.Unsupported as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("\nThe install was interrupted. Run the same command again to finish it.")
    return PYTHON


def _install(extra: str) -> None:
    torch_build.require_supported(sys.version_info[:2], platform.system(), platform.machine())
    _require_short_path()
    index, reason = torch_build.choose_index(platform.system(), torch_build.find_card())
    if _UNFINISHED.exists():
        if Path(sys.prefix) == VENV:
            sys.exit(
                "The last install was interrupted, and .venv cannot repair itself. Run `deactivate`, then this again."
            )
        # pip may have been stopped halfway through a package, and would take that one for installed.
        _say("The last install did not finish, so it starts afresh. What was downloaded is reused.")
        shutil.rmtree(VENV)
    is_first = not any(VENV.glob("installed-*"))
    VENV.mkdir(exist_ok=True)
    _UNFINISHED.touch()
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        _say(f"Making a Python environment in {VENV}. Nothing outside that folder is changed.")
        if subprocess.call([sys.executable, "-m", "venv", VENV]):
            sys.exit("Python could not make an environment. On Debian or Ubuntu, install the package python3-venv.")
    _say(f"Installing torch ({reason}). This can take some minutes, and happens once.")
    code = _pip("pip>=24") or _pip("torch", *_source_of_torch(index))  # An older pip misreads PyTorch's index.
    if not code:
        _say("Installing lowmem_ui and its other libraries.")
        code = _pip("--editable", f".[{extra}]" if extra else ".")
    if not code or (code == 1 and not is_first):  # pip puts back what it was replacing, but not what it was adding.
        _UNFINISHED.unlink()
    if code:
        sys.exit("The install failed, for the reason above. Check the network and the free disk space, and try again.")


def _source_of_torch(index: str | None) -> list[str]:
    if index == torch_build.CPU_INDEX:  # pip prefers this build, and where its index is blocked takes the usual one.
        return ["--no-deps", "--retries", "1", "--extra-index-url", index]
    return ["--index-url", index] if index else []


def _pip(*arguments: str) -> int:
    versions = _VERSIONS.relative_to(ROOT)
    return subprocess.call([PYTHON, "-m", "pip", "install", "--constraint", versions, *arguments], cwd=ROOT)


def _require_short_path() -> None:
    """torch's deepest file lies 198 characters below this folder, and Windows allows 259 unless told otherwise."""
    if sys.platform == "win32" and len(str(ROOT)) > 60:
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return
        sys.exit(f"The path {ROOT} is too long for torch's files. Move the folder, for example to C:\\lowmem_ui.")


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """A second start waits for the first one's install. SQLite is the standard library's only portable file lock."""
    with contextlib.closing(sqlite3.connect(ROOT / ".venv.lock", timeout=24 * 3600)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        yield


def _has_dependencies() -> bool:
    import tomllib  # Not at the top: scripts/test.py brings older Pythons here, to be told so.

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]:
        name, least, *below = re.split(">=|,<", requirement)
        try:
            version = numbers(importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            return False
        if version < numbers(least) or (below and version >= numbers(below[0])):
            return False
    return True


def _say(text: str) -> None:
    print(f"\n== {text}", flush=True)
