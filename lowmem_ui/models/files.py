"""A model's files: what every kind has, and the usual kind, a folder of safetensors on this machine or on the Hub."""

import hashlib
import json
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

from lowmem_ui import checksums
from lowmem_ui.errors import InputError
from lowmem_ui.models import formats, hub
from lowmem_ui.models.headers import Span, read_header
from lowmem_ui.models.refusals import INDEX

SAMPLE_BYTES = 1024


class ModelFiles(ABC):
    @property
    @abstractmethod
    def folder(self) -> Path:
        """The folder with the config and the tokenizer, as transformers reads them."""

    @property
    @abstractmethod
    def weight_files(self) -> list[Path]:
        """The weight files. Those of a model on the Hub may not be downloaded yet."""

    @property
    def is_here(self) -> bool:
        return bool(self.weight_files) and all(map(Path.exists, self.weight_files))

    @abstractmethod
    def tensors(self) -> dict[str, Span]:
        """Return the location of every tensor. That of one which is not downloaded has its file's name on the Hub."""

    @abstractmethod
    def missing_bytes(self) -> int:
        """Return the size of the weights that are not downloaded yet."""

    @abstractmethod
    def checksums(self) -> dict[str, str]:
        """Return the checksum of each file here that decides what the model computes or how it is prompted."""

    @abstractmethod
    def fingerprint(self) -> str | None:
        """Hash a small sample of every tensor, or return None if they are not all here.

        This identifies the weights quickly, and is the same for a copy of them.
        """


class SafetensorsFiles(ModelFiles):
    def __init__(self, folder: Path, on_the_hub: tuple[str, str] | None = None) -> None:
        """`on_the_hub` is the model's name and commit, if `folder` is in the Hub's cache."""
        self._folder, self._on_the_hub, self._header = folder, on_the_hub, cache(read_header)

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def weight_files(self) -> list[Path]:
        folder = self._folder
        if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
            return [folder / "model.safetensors"]
        names = set(read_json(folder / INDEX).get("weight_map", {}).values())
        return [folder / Path(name).name for name in sorted(names)]

    def tensors(self) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for path in self.weight_files:
            if self._on_the_hub and not path.exists():
                spans |= hub.remote_header(*self._on_the_hub, path.name)
            else:
                spans |= self._header(_existing(path))
        return formats.arranged(spans, read_json(self._folder / "config.json"))

    def missing_bytes(self) -> int:
        return sum(span.num_bytes for span in self.tensors().values() if not span.path.is_absolute())

    def checksums(self) -> dict[str, str]:
        patterns = ("config.json", INDEX, *hub.COMPANION_PATTERNS)
        small = (path for pattern in patterns for path in self._folder.glob(pattern))
        found = checksums.of_files(sorted(path for path in {*small, *self.weight_files} if path.is_file()))
        return {path.relative_to(self._folder).as_posix(): checksum for path, checksum in found.items()}

    def fingerprint(self) -> str | None:
        if self._on_the_hub and not self.is_here:
            return None
        digest = hashlib.sha256()
        for path in self.weight_files:
            with _existing(path).open("rb") as file:
                for name, span in read_header(path).items():
                    file.seek(span.offset + span.num_bytes // 2)
                    digest.update(f"{name}{span.shape}".encode() + file.read(min(SAMPLE_BYTES, span.num_bytes // 2)))
        return digest.hexdigest()[:40]


def _existing(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} is missing, though the model's index lists it. Download the model again.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object. Repair it or download it again.")
    return content
