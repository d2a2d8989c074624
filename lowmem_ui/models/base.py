"""The base model: the frozen model that an adapter is trained against, found by Hub name or by folder."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from lowmem_ui import checksums, folders, jobs
from lowmem_ui.errors import InputError, NeedsConsent
from lowmem_ui.models import downloads, formats, hub, hub_compat, outages, refusals, transfer
from lowmem_ui.models.headers import Span, read_header
from lowmem_ui.models.refusals import INDEX

CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SYSTEM_PROMPT = "system_prompt.txt"  # Beside an adapter whose chats all had the same one.
_SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class Base:
    """Identifies a base model and gives access to its files.

    `name` is a Hub name and `revision` its commit, or they are an absolute path and a fingerprint of the weights there.
    """

    name: str
    revision: str
    # Each file's checksum by name, set by `pinned`. A file that later differs is refused. Runs of format 1 have none.
    checksums: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_local(self) -> bool:
        return bool(PureWindowsPath(self.name).anchor)  # This recognises both Windows and POSIX absolute paths.

    @property
    def public_name(self) -> str:
        """The name to put in files that may be shared. It leaves out where the user keeps their models."""
        return Path(self.name).name if self.is_local else self.name

    @cached_property
    def folder(self) -> Path:
        """The folder with the config, the tokenizer and, after `download`, the weights. Changed files are refused."""
        if not self.is_local:
            folder = (
                downloads.snapshot_of(self.name, self.revision) or hub.fetch_small_files(self.name, self.revision)[0]
            )
        elif not (folder := Path(self.name)).is_dir():
            raise InputError(f"The model folder {self.name} is gone. Put it back, or name its new place with --base.")
        if changed := self._changed_in(folder):
            remedy = (
                "Put it back as it was"
                if self.is_local
                else f"Delete {hub_compat.model_folder(folder)} to download it again"
            )
            raise NeedsConsent(
                f"The base model in {folder} has changed since the run began: {changed}.",
                f"{remedy}. "
                "Or go on with it as it is now, by `lowmem resume --accept-changed-base`; for one chat or export, "
                "name it with --base.",
                "accept_changed_base",
            )
        return folder

    def pinned(self) -> "Base":
        """Return a copy that records the current checksums of the model's files."""
        return replace(self, checksums=_checksums_in(self.folder))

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
        own, theirs = self.checksums, _checksums_in(other.folder) if self.checksums else {}
        if not self.is_local and self == other:
            own, theirs = _in_both(own, theirs)
        if _weights_among(own) and _weights_among(theirs):
            return _differences(own, theirs)
        has_same_weights = (
            self.revision == other.revision or (self.fingerprint_here() or "unknown") == other.fingerprint_here()
        )
        small = [{name: each[name] for name in each.keys() - _weights_among(each)} for each in (own, theirs)]
        return _differences(*small) if has_same_weights else "the weights differ"

    def _changed_in(self, folder: Path) -> str:
        if not self.checksums:
            return "the weights differ" * (self.is_local and find_base(self.name) != self)
        both = self.checksums, _checksums_in(folder)
        return _differences(*(both if self.is_local else _in_both(*both)))

    def fingerprint_here(self) -> str | None:
        """Return the fingerprint of the weights, or None if they are not on this machine."""
        if self.is_local:
            return self.revision
        files = _weight_files(folder) if (folder := downloads.snapshot_of(self.name, self.revision)) else []
        return _fingerprint(files) if files and all(map(Path.exists, files)) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        return _weight_files(self.folder)

    def generation_settings(self) -> dict[str, Any]:
        path = self.folder / GENERATION_CONFIG
        return read_json(path) if path.exists() else {"eos_token_id": self.config.get("eos_token_id")}

    def tensors(self) -> dict[str, Span]:
        """Return the location of every tensor. Headers of files that are not downloaded yet are read from the Hub."""
        spans: dict[str, Span] = {}
        for path in self.weight_files:
            spans |= self._header(path) if path.exists() else hub.remote_header(self.name, self.revision, path.name)
        formats.require_decodable(spans)
        return spans

    @cached_property
    def _header(self) -> Callable[[Path], dict[str, Span]]:
        return cache(read_header)

    def read(self, span: Span) -> bytes:
        """Read a small span, such as a few rows of a tensor. It comes from the Hub if its file is not downloaded."""
        return span.read() if span.path.is_absolute() else hub.remote_bytes(self.name, self.revision, span)

    def download_bytes(self) -> int:
        """Return the size of the weights that are not downloaded yet."""
        missing = {path.name for path in self.weight_files if not path.exists()}
        return sum(span.num_bytes for span in self.tensors().values() if span.path.name in missing)

    def download(self, on_progress: Callable[[int, int], None]) -> None:
        if not self.is_local:
            hub.download(self.name, self.revision, self.weight_files, on_progress)
            self.require_as_published()

    def require_as_published(self) -> None:
        """Raise InputError if a downloaded weight file differs from the Hub's checksum. Pinned files are skipped."""
        unpinned = [path for path in self.weight_files if not self.is_local and path.name not in self.checksums]
        published = {path: checksum for path in unpinned if (checksum := transfer.published_checksum(path))}
        for path, checksum in checksums.of_files(published).items():
            if checksum != published[path]:
                raise InputError(
                    f"The download of {self.name} is damaged: {path.name} differs from what the Hub published. "
                    f"Delete {hub_compat.model_folder(self.folder)}, and it is downloaded again."
                )

    def download_in_job(self, notify: jobs.Notify) -> None:
        with outages.transferring_in_job(notify):
            self.download(jobs.progress(notify, "Downloading the base"))

    def quantised_folder(self, quant: str) -> Path:
        return folders.cache() / "quantised" / f"{Path(self.name).name}-{self.revision[:16]}-{quant}"


def typed_name(model: str) -> str:
    """Return the model name or path in what a user typed, which may be a Hub link or in quotes."""
    return model.strip().strip("\"'").removeprefix("https://huggingface.co/").rstrip("/").removesuffix("/tree/main")


def find_base(model: str) -> Base:
    """Resolve what a user typed, and refuse what cannot be trained. Downloads no weights."""
    name = typed_name(model)
    if not name:
        raise InputError("No model was given. Give a Hub name such as Qwen/Qwen3-0.6B, or a folder.")
    path = folders.typed_path(name)
    if name.lower().endswith(".gguf"):
        raise _gguf_refusal(name)
    if path.is_file():
        raise InputError(f"{path} is a file. Give the folder that holds the model's config.json and its weights.")
    if path.is_dir():
        _require_trainable(str(path), path, [file.name for file in path.iterdir()])
        return Base(str(path), _fingerprint(_weight_files(path)))
    if Path(name).is_absolute():
        raise InputError(f"The model folder {path} does not exist. Check the path, and that its drive is connected.")
    folder, files = hub.fetch_small_files(name)
    _require_trainable(name, folder, files)
    return Base(name, folder.name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object. Repair it or download it again.")
    return content


def _require_trainable(name: str, folder: Path, files: list[str]) -> None:
    if not refusals.has_safetensors(files) and any(file.lower().endswith(".gguf") for file in files):
        raise _gguf_refusal(name)
    config = read_json(folder / "config.json") if "config.json" in files else None
    refusals.require_trainable(name, folder, files, config)


def _gguf_refusal(name: str) -> InputError:
    return InputError(
        f"{name} is a GGUF model, which can be run but not trained. "
        "Choose the original safetensors model; the GGUF's page names it as its base model."
    )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    return [folder / Path(name).name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]


def _checksums_in(folder: Path) -> dict[str, str]:
    """Return the checksum of each file that decides what the model computes or how it is prompted."""
    small = (path for pattern in ("config.json", INDEX, *hub.COMPANION_PATTERNS) for path in folder.glob(pattern))
    files = sorted(path for path in {*small, *_weight_files(folder)} if path.is_file())
    return {path.relative_to(folder).as_posix(): checksum for path, checksum in checksums.of_files(files).items()}


def _weights_among(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.endswith(".safetensors")}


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


def _fingerprint(files: list[Path]) -> str:
    """Hash a small sample of every tensor. This identifies the weights quickly, and is the same for a copy of them."""
    digest = hashlib.sha256()
    for path in files:
        if not path.exists():
            raise InputError(f"{path} is missing, though the model's index lists it. Download the model again.")
        with path.open("rb") as file:
            for name, span in read_header(path).items():
                file.seek(span.offset + span.num_bytes // 2)
                digest.update(f"{name}{span.shape}".encode() + file.read(min(_SAMPLE_BYTES, span.num_bytes // 2)))
    return digest.hexdigest()[:40]
