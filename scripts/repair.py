"""Mends a virtual environment that has moved, has lost its Python, or holds half a library. Needs no network."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts import pip_calls, supported

# pip has no command that rewrites the commands it has made, so this borrows the class that pip makes them with.
_REWRITE_COMMANDS = """
import importlib.metadata, sys, sysconfig
from pip._vendor.distlib.scripts import ScriptMaker
maker = ScriptMaker(None, sysconfig.get_path("scripts"))
maker.clobber, maker.set_mode, maker.variants = True, True, {""}
for entry in importlib.metadata.entry_points(group="console_scripts"):
    for name in [entry.name] + [f"pip3.{sys.version_info.minor}"] * (entry.name == "pip"):
        maker.make(f"{name} = {entry.module}:{entry.attr}")
"""
_ASK_BASE = """
import json, runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
print(json.dumps([sys._base_executable, sys.version_info[:2]]))
"""


def python_of(venv: Path) -> Path:
    return venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def working_base(venv: Path) -> str | None:
    """The Python that the environment stands on, unless that has gone, has become another version or does not fit."""
    question = [str(python_of(venv)), "-c", _ASK_BASE, supported.__file__]
    try:
        base, version = json.loads(subprocess.run(question, capture_output=True).stdout)
    except (OSError, ValueError):
        return None
    return str(base) if tuple(version) == version_of(venv) else None


def version_of(venv: Path) -> tuple[int, ...]:
    """The version of Python that the environment's libraries are for."""
    settings = venv / "pyvenv.cfg"
    for line in settings.read_text("utf-8", "replace").splitlines() if settings.exists() else []:
        name, _, value = line.partition("=")
        if name.strip() in ("version", "version_info"):
            return tuple(int(number) for number in value.split(".")[:2] if number.strip().isdigit())
    return ()


def link(venv: Path, base: str) -> None:
    """Make the environment, or set it on `base` at its present place. Its libraries are kept."""
    if not working_base(venv):
        for stale in python_of(venv).parent.glob("python*"):  # venv would leave a link that leads nowhere.
            if stale.is_symlink():
                stale.unlink()
    if os.name != "nt" or Path(sys.prefix) != venv:  # Windows lets nothing replace a program that is running.
        pip_calls.call([base, "-m", "venv", "--without-pip", str(venv)], cwd=venv.parent)
    require_pip(venv)
    pip_calls.call([str(python_of(venv)), "-c", _REWRITE_COMMANDS], cwd=venv.parent)


def require_pip(venv: Path) -> None:
    python = str(python_of(venv))
    if subprocess.run([python, "-c", "import pip._internal.commands.install"], capture_output=True).returncode:
        for folder in _in_libraries(venv, "pip") + _in_libraries(venv, "pip-*.dist-info"):
            shutil.rmtree(folder)
        pip_calls.call([python, "-m", "ensurepip", "--default-pip"], cwd=venv.parent)


def point_at_project(venv: Path) -> None:
    """Make the path from the environment to our source a relative one.

    That survives a move. It also holds no letter outside ASCII, which Windows's Python may misread in a .pth file.
    """
    for pointer in _in_libraries(venv, "*lowmem_ui.pth"):
        pointer.write_text(os.path.relpath(venv.parent.resolve(), pointer.parent.resolve()) + "\n", "utf-8")
    for origin in _in_libraries(venv, "lowmem_ui-*.dist-info/direct_url.json"):
        origin.write_text(json.dumps({"dir_info": {"editable": True}, "url": venv.parent.as_uri()}), "ascii")


def installed(venv: Path) -> dict[str, str]:
    """The version of each library, by its name with underscores."""
    names = (folder.stem.partition("-") for folder in _in_libraries(venv, "*.dist-info"))
    return {name.lower(): version for name, _, version in names}


def damaged(venv: Path) -> list[Path]:
    """The records of the libraries that pip was stopped halfway through, and would take for installed."""
    return [folder for folder in _in_libraries(venv, "[!~]*.dist-info") if not _is_whole(folder)]


def remove_damaged(venv: Path) -> None:
    while records := damaged(venv):  # Removing one may damage another that shares a file with it.
        for record in records:
            for file in _sizes(record):
                file.unlink(missing_ok=True)
            shutil.rmtree(record)
    for set_aside in _in_libraries(venv, "~*"):  # pip renames what it is replacing so.
        shutil.rmtree(set_aside, ignore_errors=True)


def _is_whole(record: Path) -> bool:
    sizes = _sizes(record)
    is_finished = (record / "INSTALLER").exists() and bool(sizes)  # pip writes these two last.
    return is_finished and all(file.is_file() and (file.stat().st_size or not size) for file, size in sizes.items())


def _sizes(record: Path) -> dict[Path, int]:
    """The files that a library's record lists among the libraries, with their sizes when they were installed."""
    listing = record / "RECORD"
    rows = csv.reader(listing.read_text("utf-8", "replace").splitlines() if listing.exists() else [])
    return {
        record.parent / row[0]: int(row[2])
        for row in rows
        if len(row) == 3 and row[2].isdigit() and not (".." in row[0] or Path(row[0]).anchor or row[0].endswith(".pyc"))
    }


def _in_libraries(venv: Path, pattern: str) -> list[Path]:
    libraries = "Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages"
    return list(venv.glob(f"{libraries}/{pattern}"))
