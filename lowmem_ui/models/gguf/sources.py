"""Finds the files of a GGUF model by its name: a path, `ollama:NAME:TAG`, or `owner/repo:TYPE` on the Hub."""

import io
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from lowmem_ui.errors import InputError
from lowmem_ui.models import downloads, hub, hub_compat
from lowmem_ui.models.headers import Span
from lowmem_ui.models.ollama import store
from lowmem_ui.models.ollama.store import OllamaModel

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?i)(?<![a-z0-9])((UD-)?[IT]?Q\d(_[A-Z0-9]{1,3})*|B?F(P)?(16|32)|MXFP4(_MOE)?)(?![a-z0-9_])")
_READ_AHEAD_BYTES = 2**22


@dataclass(frozen=True)
class Source:
    name: str  # It finds the same model again.
    paths: list[Path]  # The parts in order. Those on the Hub may not be downloaded yet.
    commit: str | None = None
    sizes: dict[Path, int] = field(default_factory=dict)  # Of the parts on the Hub.
    ollama: OllamaModel | None = None

    def open(self, path: Path) -> BinaryIO:
        if path.exists() or not self.commit:
            return path.open("rb")
        remote = _OnTheHub(self.name.partition(":")[0], self.commit, path, self.sizes[path])
        return io.BufferedReader(remote, _READ_AHEAD_BYTES)


def find_source(name: str, commit: str | None = None) -> Source:
    if name.startswith(store.PREFIX):
        model = store.find(own := name.removeprefix(store.PREFIX))
        return Source(store.PREFIX + store.full_name(own), model.weights, ollama=model)
    if not Path(name).is_absolute():
        return _on_the_hub(*name.split(":", 1), commit=commit)
    paths = list(map(Path, parts_of(name)))
    if missing := [path for path in paths if not path.is_file()]:
        remedy = "Put all its parts into one folder" if len(missing) < len(paths) else "Check the path and its drive"
        raise InputError(f"The model file {missing[0]} does not exist. {remedy}.")
    return Source(str(paths[0]), paths)


def parts_of(file: str) -> list[str]:
    """Return the names of all the parts of a model, given that of any one."""
    if not (match := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{number + 1:05}-of-{match[2]}", file) for number in range(max(int(match[2]), 1))]


def models_among(files: Iterable[str]) -> list[str]:
    """Return each GGUF model's first part. The projectors and importance matrices beside them are left out."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    models = (file for file in ggufs if not re.search(r"(?i)^\.|mmproj|imatrix\.gguf$", Path(file).name))
    return sorted({parts_of(file)[0] for file in models})


def tag_of(file: str, models: list[str]) -> str:
    """Return what tells a file from a repository's other `models`: its type if that is enough, or else its name."""
    return _type_in(file) if _type_in(file) and list(map(_type_in, models)).count(_type_in(file)) == 1 else file


def _type_in(file: str) -> str:
    return "".join([match[0] for match in _TYPE.finditer(Path(file).name)][-1:]).upper()


def _on_the_hub(repo: str, tag: str, *, commit: str | None) -> Source:
    """A model that is downloaded already is used without asking the Hub, as is a listing of a known commit."""
    for snapshot in downloads.snapshots(repo):
        here = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        matches = _matching(tag, models_among(here))
        paths = [snapshot / part for file in matches for part in parts_of(file)]
        if commit in (None, snapshot.name) and tag and len(matches) == 1 and all(map(Path.exists, paths)):
            return Source(f"{repo}:{tag}", paths, snapshot.name)
    commit, sizes = _listing(repo, commit)
    models = models_among(sizes)
    if not models:
        raise InputError(f"{repo} has no GGUF model. Leave out :{tag}, or choose a repository that has one.")
    if len(matches := _matching(tag, models) if tag else models) != 1:
        tags = [tag_of(file, models) for file in matches or models]
        raise InputError(
            f"{repo} has {'several GGUF models' if matches else 'no such GGUF'}. Name one after a colon, as in "
            f"{repo}:{'Q4_K_M' if 'Q4_K_M' in tags else tags[0]}. It has {', '.join(tags)}."
        )
    if missing := [part for part in parts_of(matches[0]) if part not in sizes]:
        raise InputError(f"{repo} lacks {missing[0]}, a part of that model. Choose another.")
    snapshot = hub_compat.snapshot_in(downloads.cache_of(repo), repo, commit)
    parts = {snapshot / part: sizes[part] for part in parts_of(matches[0])}
    return Source(f"{repo}:{tag or tag_of(matches[0], models)}", list(parts), commit, parts)


def _matching(tag: str, models: list[str]) -> list[str]:
    named = [file for file in models if parts_of(tag)[0].lower() in (file.lower(), Path(file).name.lower())]
    return named or [file for file in models if _type_in(file) == tag.upper()]


def _listing(repo: str, commit: str | None) -> tuple[str, dict[str, int]]:
    newest, listed = (commit, None) if commit else hub.model_files(repo, None)
    sizes = json.loads(
        hub.kept(f"{repo}@{newest}", lambda: json.dumps(listed or hub.model_files(repo, newest)[1]).encode())
    )
    return newest, {
        file: size for file, size in sizes.items() if ".." not in Path(file).parts and not Path(file).anchor
    }


class _OnTheHub(io.RawIOBase):
    """A file that is not downloaded, of which only the ranges that are read are fetched."""

    def __init__(self, repo: str, commit: str, path: Path, size: int) -> None:
        self._repo, self._commit, self._file = repo, commit, Path(hub_compat.name_in_repository(path))
        self._size, self._place = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._place)) <= 0:
            return 0
        content = hub.remote_bytes(self._repo, self._commit, Span(self._file, self._place, "U8", (count,)))
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)
