"""The base model: the frozen model that an adapter is trained against, found by its name or its path."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import unquote

from lowmem_ui import checksums, folders
from lowmem_ui.errors import InputError, NeedsConsent
from lowmem_ui.models import downloads, hub, hub_compat, refusals, transfer
from lowmem_ui.models.files import ModelFiles, SafetensorsFiles
from lowmem_ui.models.files import read_json as read_json
from lowmem_ui.models.headers import Span
from lowmem_ui.models.ollama import store as ollama
from lowmem_ui.settings.schema import Quant

if TYPE_CHECKING:
    from lowmem_ui.models.gguf.base_files import GgufFiles

LEAN_COPY = "lean"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SYSTEM_PROMPT = "system_prompt.txt"  # Beside an adapter whose chats all had the same one.


@dataclass(frozen=True)
class Base:
    """Identifies a base model and gives access to its files.

    `name` is a Hub name and `revision` its commit. Or it is an absolute path or `ollama:NAME:TAG`, and `revision` a
    fingerprint of the weights there. The Hub name of a GGUF ends in a colon and the file's type or name.
    """

    name: str
    revision: str
    # Each file's checksum by name, set by `pinned`. A file that later differs is refused. Runs of format 1 have none.
    checksums: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def path(self) -> Path | None:
        """The model's folder or file, if it is named by one. Both Windows and POSIX paths are recognised."""
        return Path(self.name) if PureWindowsPath(self.name).anchor else None

    @property
    def ollama_name(self) -> str | None:
        return self.name.removeprefix(ollama.PREFIX) if self.name.startswith(ollama.PREFIX) else None

    @property
    def is_local(self) -> bool:
        return bool(self.path or self.ollama_name)

    @property
    def repository(self) -> str:
        """The Hub's repository, for a model that is not local."""
        return self.name.partition(":")[0]

    @property
    def public_name(self) -> str:
        """The name to put in files that may be shared. It leaves out where the user keeps their models."""
        return self.path.name if self.path else self.name

    def is_called(self, model: str) -> bool:
        """Whether this is the model that a user means by that name. A GGUF has several, which only finding it tells."""
        if self.name in (typed_name(model), str(folders.typed_path(model))):
            return True
        with suppress(InputError):
            return self.is_gguf and find_base(model).name == self.name
        return False

    @property
    def is_gguf(self) -> bool:
        return _is_gguf_file(self.path) if self.path else ":" in self.name

    @property
    def gguf(self) -> "GgufFiles":
        """The files of a model that `is_gguf`."""
        return self._files  # type: ignore[return-value]

    @property
    def is_gone(self) -> bool:
        if self.ollama_name:
            return self.ollama_name not in ollama.manifests()
        return bool(self.path and not self.path.exists())

    @cached_property
    def _files_as_they_are(self) -> ModelFiles:
        if self.is_gone:
            what = "Ollama's model" if self.ollama_name else "The model file" if self.is_gguf else "The model folder"
            name = self.ollama_name or self.name
            raise InputError(f"{what} {name} is gone. Put it back, or name its new place with --base.")
        if self.is_gguf:
            return _gguf_files(self.name, None if self.is_local else self.revision)
        if self.path:
            return SafetensorsFiles(self.path)
        folder = downloads.snapshot_of(self.name, self.revision) or hub.fetch_small_files(self.name, self.revision)[0]
        return SafetensorsFiles(folder, (self.name, self.revision))

    @cached_property
    def _files(self) -> ModelFiles:
        """The model's files. Changed ones are refused."""
        if changed := self._changes():
            place = self.name if self.is_local else _cache_folder(self._files_as_they_are)
            remedy = "Put it back as it was" if self.is_local else f"Delete {place} to download it again"
            raise NeedsConsent(
                f"The base model in {place} has changed since the run began: {changed}.",
                f"{remedy}. "
                "Or go on with it as it is now, by `lowmem resume --accept-changed-base`; for one chat or export, "
                "name it with --base.",
                "accept_changed_base",
            )
        return self._files_as_they_are

    @property
    def folder(self) -> Path:
        """The folder with the config and the tokenizer."""
        return self._files.folder

    def pinned(self) -> "Base":
        """Return a copy that records the current checksums of the model's files."""
        return replace(self, checksums=self._files.checksums())

    @property
    def has_pinned_weights(self) -> bool:
        return bool(_weights_among(self.checksums))

    def with_checksums_from(self, later: "Base") -> "Base":
        """Return a copy with missing checksums filled in from `later`, a later pin of the same revision.

        The weights may not have been downloaded yet when this one was pinned.
        """
        names = _weights_among(later.checksums) if self.checksums else later.checksums
        learned = {name: later.checksums[name] for name in names if later.revision == self.revision}
        return replace(self, checksums=learned | self.checksums)

    def as_it_is_now(self) -> "Base":
        """Return this model pinned afresh, accepting any changes to its files."""
        return (find_base(self.name) if self.is_local else Base(self.name, self.revision)).pinned()

    def difference_from(self, other: "Base") -> str:
        """Describe how `other` differs, or return "" if it is the same model. This model's files need not exist."""
        if self.checksums and self.checksums == other.checksums:
            return ""
        own, theirs = self.checksums, other.pinned().checksums if self.checksums else {}
        if not self.is_local and self == other:
            own, theirs = _in_both(own, theirs)
        if _weights_among(own) and _weights_among(theirs):
            return _differences(own, theirs)
        has_same_weights = (
            self.revision == other.revision or (self.fingerprint_here() or "unknown") == other.fingerprint_here()
        )
        small = [{name: each[name] for name in each.keys() - _weights_among(each)} for each in (own, theirs)]
        return _differences(*small) if has_same_weights else "the weights differ"

    def _changes(self) -> str:
        if not self.checksums:
            return "the weights differ" * (self.is_local and self._files_as_they_are.fingerprint() != self.revision)
        both = self.checksums, self._files_as_they_are.checksums()
        return _differences(*(both if self.is_local else _in_both(*both)))

    def fingerprint_here(self) -> str | None:
        """Return the fingerprint of the weights, or None if they are not on this machine."""
        if self.is_local:
            return self.revision
        is_known = self.is_gguf or downloads.snapshot_of(self.name, self.revision)
        return self._files_as_they_are.fingerprint() if is_known else None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        return self._files.weight_files

    @property
    def weights_folder(self) -> Path:
        """The folder that holds the weights, or will once they are downloaded."""
        return self.weight_files[0].parent if self.is_gguf else self.folder

    def generation_settings(self) -> dict[str, Any]:
        path = self.folder / GENERATION_CONFIG
        return read_json(path) if path.exists() else {"eos_token_id": self.config.get("eos_token_id")}

    def tensors(self) -> dict[str, Span]:
        """Return the location of every tensor. Headers of files that are not downloaded yet are read from the Hub."""
        return self._files.tensors()

    def float_type(self) -> str:
        """Return the type in which decoded weights are written: that of the model's own floats."""
        floats = [span for span in self.tensors().values() if span.is_float]
        largest = max(floats, key=lambda span: span.num_bytes)
        is_only_for_norms = self.is_gguf and largest.dtype == "F32" and len(floats) < len(self.tensors())
        return "BF16" if is_only_for_norms else largest.dtype

    def read(self, span: Span) -> bytes:
        """Read a small span, such as a few rows of a tensor. It comes from the Hub if its file is not downloaded."""
        return span.read() if span.path.is_absolute() else hub.remote_bytes(self.repository, self.revision, span)

    def download_bytes(self) -> int:
        """Return the size of the weights that are not downloaded yet."""
        return self._files.missing_bytes()

    def download(self, on_progress: Callable[[int, int], None]) -> None:
        if not self.is_local:
            hub.download(self.repository, self.revision, self.weight_files, on_progress)
            self.require_as_published()

    def require_as_published(self) -> None:
        """Raise InputError if a downloaded weight file differs from the Hub's checksum. Pinned files are skipped."""
        unpinned = [path for path in self.weight_files if not self.is_local and path.name not in self.checksums]
        published = {path: checksum for path in unpinned if (checksum := transfer.published_checksum(path))}
        for path, checksum in checksums.of_files(published).items():
            if checksum != published[path]:
                raise InputError(
                    f"The download of {self.name} is damaged: {path.name} differs from what the Hub published. "
                    f"Delete {_cache_folder(self._files)}, and it is downloaded again."
                )

    def has_lean_copy(self) -> bool:
        return any((self.quantised_folder(quant) / LEAN_COPY).is_dir() for quant in get_args(Quant))

    def quantised_folder(self, quant: str) -> Path:
        return folders.cache() / "quantised" / f"{Path(self.name).name}-{self.revision[:16]}-{quant}"


def typed_name(model: str) -> str:
    """Return the model name or path in what a user typed, which may be a Hub link or in quotes."""
    name = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", model.strip().strip("\"'")).rstrip("/")
    if link := re.fullmatch(r"([\w.-]+/[\w.-]+)/(?:blob|resolve)/main/(.+\.gguf)(\?.*)?", name):
        return f"{link[1]}:{unquote(link[2])}"
    return re.sub(r"(?i)^ollama: *", ollama.PREFIX, name.removesuffix("/tree/main"))


def find_base(model: str) -> Base:
    """Resolve what a user typed, and refuse what cannot be trained. Downloads no weights."""
    name = typed_name(model)
    if not name:
        raise InputError("No model was given. Give a Hub name such as Qwen/Qwen3-0.6B, or a folder.")
    path = folders.typed_path(name)
    if name.startswith(ollama.PREFIX):
        return _find_gguf(name)
    if path.exists() or Path(name).is_absolute():
        return _find_on_disk(path)
    for spelling in (name, f"hf.co/{name}") if ":" in name else ():
        if ollama.full_name(spelling) in ollama.manifests():  # It is spelled as Ollama lists it, and is already here.
            return _find_gguf(ollama.PREFIX + spelling)
    if re.fullmatch(r"[\w.-]+/[\w.-]+:.+", name):
        return _find_gguf(name)
    if re.fullmatch(r"[\w.-]{2,}:[\w.-]+", name):  # This gives the error that lists Ollama's models.
        return _find_gguf(ollama.PREFIX + name)
    if _is_gguf_file(path) and name.count("/") != 1:
        return _find_on_disk(path)
    for snapshot in downloads.snapshots(name):
        if Base(name, snapshot.name).has_lean_copy():  # A newer revision would have to be downloaded whole.
            return Base(name, snapshot.name)
    folder, files = hub.fetch_small_files(name)
    if _has_only_ggufs(files):
        return _find_gguf(f"{name}:")
    _require_trainable(name, folder, files)
    return Base(name, folder.name)


def _find_on_disk(path: Path) -> Base:
    if _is_gguf_file(path):
        return _find_gguf(str(path))
    if path.is_file():
        raise InputError(f"{path} is no GGUF. Give one, or the folder that holds a model's config.json and weights.")
    if not path.is_dir():
        raise InputError(f"The model folder {path} does not exist. Check the path, and that its drive is connected.")
    files = [file.name for file in path.iterdir()]
    if _has_only_ggufs(files):
        from lowmem_ui.models.gguf.sources import models_among

        if len(models := models_among(files) or [file for file in files if _is_gguf_file(path / file)]) > 1:
            raise InputError(f"{path} holds several models. Give the path of one: {', '.join(models)}.")
        return _find_gguf(str(path / models[0]))
    _require_trainable(str(path), path, files)
    return Base(str(path), SafetensorsFiles(path).fingerprint() or "")


def _find_gguf(name: str) -> Base:
    files = _gguf_files(name, None)
    return Base(files.source.name, files.source.commit or files.fingerprint() or "")


def _gguf_files(name: str, commit: str | None) -> "GgufFiles":
    from lowmem_ui.models.gguf.base_files import GgufFiles  # It imports numpy, which a supervisor does without.

    return GgufFiles(name, commit)


def _is_gguf_file(path: Path) -> bool:
    """Whether a path names a GGUF. Ollama's blobs and the Hub's have no suffix."""
    return not path.is_dir() and (path.suffix.lower() == ".gguf" or (path.is_file() and not path.suffix))


def _has_only_ggufs(files: list[str]) -> bool:
    return not refusals.has_safetensors(files) and any(file.lower().endswith(".gguf") for file in files)


def _require_trainable(name: str, folder: Path, files: list[str]) -> None:
    config = read_json(folder / "config.json") if "config.json" in files else None
    refusals.require_trainable(name, folder, files, config)


def _cache_folder(files: ModelFiles) -> Path:
    return hub_compat.model_folder(hub_compat.snapshot_holding(files.weight_files[0]))


def _weights_among(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.endswith((".safetensors", ".gguf"))}


def _in_both(one: dict[str, str], other: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Keep only the files that both sides list, since the Hub's cache may lack a file until it is needed."""
    names = one.keys() & other.keys()
    return {name: one[name] for name in names}, {name: other[name] for name in names}


def _differences(before: dict[str, str], now: dict[str, str]) -> str:
    names = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
    changes = [
        f"{name} {'is new' if name not in before else 'differs' if name in now else 'is gone'}" for name in names
    ]
    return ", ".join(changes[:4]) + f", and {len(changes) - 4} more" * (len(changes) > 4)
