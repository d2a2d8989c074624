"""From what a user names to files on this machine: a file, a folder, or a data set on the Hub."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from lowmem_ui import folders
from lowmem_ui.data import limits
from lowmem_ui.data.readers import SUFFIXES
from lowmem_ui.errors import InputError
from lowmem_ui.folders import PathLike
from lowmem_ui.models import hub
from lowmem_ui.words import counted

Data = PathLike | Sequence[PathLike]
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|dataset_infos?|dataset_dict)\.\w+")
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/(.+))?", re.ASCII)
_OTHER_SPLIT = re.compile(r"(?i)(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def names_in(data: Data) -> list[str]:
    return [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]


def data_name(data: Data) -> str:
    return ", ".join(folders.typed_path(name).name for name in names_in(data)[:3])


def absolute_names(data: Data | None) -> list[str]:
    """Return the data's names with local paths made absolute, so that they mean the same from any working folder."""
    paths = {name: folders.typed_path(name) for name in names_in(data or []) if name.strip()}
    return [str(path) if path.exists() else name for name, path in paths.items()]


def find_files(data: Data) -> tuple[list[Path], list[str]]:
    """Return the data's files, downloading any from the Hub, and warnings about files in a folder that are left out."""
    files: list[Path] = []
    warnings: list[str] = []
    for name in filter(str.strip, names_in(data)):
        path = folders.typed_path(name)
        if path.is_dir():
            files += _in_folder(path, warnings)
        else:
            files += [path] if path.exists() else _on_hub(name, path)
    if not files:
        raise InputError("No data was given. Give a file, a folder or the name of a data set on the Hub.")
    for path in files:
        limits.require_size(path.name, path.stat().st_size)
    return list(dict.fromkeys(files)), warnings


def _in_folder(folder: Path, warnings: list[str]) -> list[Path]:
    found: list[Path] = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
        if len(found) > limits.FILES:
            raise InputError(f"{folder} holds over {limits.FILES:,} files. Give the folder that holds just the data.")
    usable = sorted(filter(_is_data, found), key=_in_natural_order)
    if not usable:
        raise InputError(f"{folder} holds no data files. These kinds are read: {' '.join(SUFFIXES)}")
    if left_out := sorted(path.name for path in found if not _is_data(path)):
        warnings.append(f"Left out {counted(len(left_out), 'file')} in {folder.name}: {', '.join(left_out[:8])}.")
    return usable


def _is_data(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in SUFFIXES and not _ABOUT_THE_DATA.fullmatch(path.name)


def _in_natural_order(path: Path) -> str:
    """Return a sort key that orders numbers by value, so that chapter 2 comes before chapter 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.as_posix().casefold())


def _on_hub(typed: str, path: Path) -> list[Path]:
    text = typed.strip().strip("\"'").removeprefix("https://huggingface.co/datasets/")
    match = _HUB_NAME.fullmatch(re.sub(r"/(tree|blob|resolve)/main\b", "", text).rstrip("/"))
    if not match or Path(match[1]).suffix.lower() in SUFFIXES:
        raise InputError(f"The data file {path} does not exist. Check the path, and that its drive is connected.")
    name, part = match[1], match[2] or ""
    sizes = {file: size for file, size in hub.dataset_files(name).items() if _is_data(PurePosixPath(file))}
    chosen = _one_table(name, [file for file in sizes if file.startswith(part)], is_named=bool(part))
    limits.require_size(text, sum(sizes[file] for file in chosen))
    return [hub.fetch_dataset_file(name, file) for file in chosen]


def _one_table(name: str, files: list[str], *, is_named: bool) -> list[str]:
    """Return the shards of a Hub data set's training split. If it has several variants, the user is asked to choose."""
    training = [file for file in files if not _OTHER_SPLIT.search(file)] or (files if is_named else [])
    tables = _by_table([file for file in training if "train" in file.lower()] or training)
    if not tables:
        raise InputError(f"{name} has no training files of a kind that is read: {' '.join(SUFFIXES)}")
    if len(tables) > 1:
        choices = ", ".join(f"{name}/{table}" for table in list(tables)[:12])
        raise InputError(f"The data set {name} has several parts. Give one of them: {choices}")
    return next(iter(tables.values()))


def _by_table(files: list[str]) -> dict[str, list[str]]:
    """Group files by the table that they are shards of.

    Shards are numbered from 0 or 1. Any other number, such as a year, is part of a table's name.
    """
    numbers = {file: list(re.finditer(r"\d{3,}", file)) for file in sorted(files)}
    sharded = {file[: each.start()] for file in numbers for each in numbers[file] if int(each[0]) <= 1}
    tables: dict[str, list[str]] = defaultdict(list)
    for file, found in numbers.items():
        stem = next((stem for each in found if (stem := file[: each.start()]) in sharded), file)
        tables[stem.rstrip("-_/.")].append(file)
    return tables
