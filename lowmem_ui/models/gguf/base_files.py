"""A GGUF as a base model.

A job describes it once, in a small folder that looks like a transformers model without weights: a config, a tokenizer,
and the place of each tensor in the GGUF under transformers' name for it. All else reads that folder.
"""

import contextlib
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import gguf
from pydantic import BaseModel

from lowmem_ui import checksums, folders, system
from lowmem_ui.errors import InputError
from lowmem_ui.hardware.libraries import library_versions
from lowmem_ui.jobs import Job
from lowmem_ui.models import hub_compat
from lowmem_ui.models.files import SAMPLE_BYTES, ModelFiles
from lowmem_ui.models.gguf import refusals
from lowmem_ui.models.gguf.header import BrokenFile, Header
from lowmem_ui.models.gguf.sources import Source, find_source
from lowmem_ui.models.headers import Span

TENSORS = "tensors.json"


class DescribeRequest(BaseModel):
    name: str
    commit: str | None
    folder: Path


DESCRIBE: Job[DescribeRequest, None] = Job("lowmem_ui.worker.gguf.describe", "Reading the GGUF", DescribeRequest)


@dataclass(frozen=True)
class GgufSpan(Span):
    """A span whose `dtype` is one of llama.cpp's types. Of a tensor that the file has in parts, it tells the size."""

    @property
    def num_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        return int(math.prod(self.shape) * block_bytes // block_weights)


class GgufFiles(ModelFiles):
    def __init__(self, name: str, commit: str | None = None) -> None:
        self.source = find_source(name, commit)

    @property
    def weight_files(self) -> list[Path]:
        return self.source.paths

    @cached_property
    def header(self) -> Header:
        """The header. A file that is damaged or cannot be trained is refused."""
        with self.explained():
            header = _header(self.source) if self.is_here else Header.of_parts(self.source.paths, self.source.open)
            if obstacle := refusals.obstacle(header):
                raise InputError(f"{self.source.name} {obstacle}")
            refusals.require_plausible(header)
        return header

    @property
    def type_name(self) -> str:
        return type_name(self.header)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenFile as fault:
            raise InputError(
                f"{self.source.name} cannot be used, because {fault}. Download it again, or choose another model."
            ) from None

    @cached_property
    def folder(self) -> Path:
        subject = [self.source.name, self.source.commit] if self.source.commit else [self.fingerprint()]
        digest = hashlib.sha256(json.dumps([*subject, library_versions()], sort_keys=True).encode())
        folder = folders.cache() / "gguf" / digest.hexdigest()[:32]
        if not (folder / TENSORS).exists():
            _ = self.header
            folder.parent.mkdir(parents=True, exist_ok=True)
            with system.scratch_folder(folder.parent) as scratch:
                DESCRIBE.result(
                    DescribeRequest(name=self.source.name, commit=self.source.commit, folder=scratch / "new")
                )
                if not (folder / TENSORS).exists():
                    system.remove_folder(folder)
                    with contextlib.suppress(OSError):  # Another process may just have described it too.
                        system.rename(scratch / "new", folder)
        return folder

    def tensors(self) -> dict[str, Span]:
        paths = [path if path.exists() else Path(hub_compat.name_in_repository(path)) for path in self.weight_files]
        places = json.loads((self.folder / TENSORS).read_bytes()).items()
        return {name: GgufSpan(paths[part], at, kind, tuple(shape)) for name, (part, at, kind, shape) in places}

    def missing_bytes(self) -> int:
        return sum(size for path, size in self.source.sizes.items() if not path.exists())

    def checksums(self) -> dict[str, str]:
        """The names leave out the files' own, since the same model may lie in Ollama or under another name."""
        found = checksums.of_files(filter(Path.exists, self.weight_files))
        names = {path: f"part-{number}.gguf" for number, path in enumerate(self.weight_files, 1)}
        return {names[path]: checksum for path, checksum in found.items()} | self._of_prompting

    @property
    def _of_prompting(self) -> dict[str, str]:
        ollama = self.source.ollama
        texts = {"Ollama's template": ollama.template, "Ollama's system prompt": ollama.system_prompt} if ollama else {}
        return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items() if text}

    def fingerprint(self) -> str | None:
        return self._fingerprint if self.is_here else None

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.source.ollama and replace(self.source.ollama, weights=[])).encode())
        for key, value in self.header.raw_values():
            digest.update(key.encode() + value)
        for name, entry in self.header.tensors.items():
            sample = Span(
                entry.path, entry.offset + entry.num_bytes // 2, "U8", (min(SAMPLE_BYTES, entry.num_bytes // 2),)
            )
            digest.update(f"{name}{entry.shape}{entry.kind.name}".encode() + sample.read())
        return digest.hexdigest()[:40]


def type_name(header: Header) -> str:
    """Return the name of a file's mix of types, such as Q4_K_M, or else that of its commonest type."""
    with contextlib.suppress(ValueError):
        if (stated := gguf.LlamaFileType(header.values.get("general.file_type"))).name.startswith("MOSTLY_"):
            return str(stated.name.removeprefix("MOSTLY_"))
    sizes: Counter[str] = Counter()
    for entry in header.tensors.values():
        sizes[entry.kind.name] += entry.num_bytes
    return sizes.most_common(1)[0][0]


def _header(source: Source) -> Header:
    return _unchanged_header(tuple((path, checksums.stamp_of(path)) for path in source.paths))


@lru_cache(maxsize=4)
def _unchanged_header(stamps: tuple[tuple[Path, checksums.Stamp], ...]) -> Header:
    """The page asks for the same model at each change of its form, and a large vocabulary takes a while to pass."""
    return Header.of_parts([path for path, _ in stamps])
