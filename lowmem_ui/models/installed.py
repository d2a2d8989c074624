"""Lists the models that are already on this machine. It reads only folders and headers, and never the network."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lowmem_ui import checksums, remembered
from lowmem_ui.models import downloads, formats, hub_compat, lm_studio, refusals
from lowmem_ui.models.files import SafetensorsFiles, read_json
from lowmem_ui.models.gguf import sources
from lowmem_ui.models.gguf.base_files import GgufFiles, GgufSpan
from lowmem_ui.models.headers import Span
from lowmem_ui.models.ollama import store as ollama

_MOST_DEPTH = 3  # LM Studio has publisher/model/file, and a large model's parts may lie one folder further down.


@dataclass(frozen=True)
class Contents:
    """What the plan needs to know of a model, with no tokenizer read and no job run."""

    type_name: str
    size_bytes: int
    config: dict[str, Any]
    tensors: dict[str, Span]


@dataclass(frozen=True)
class Installed:
    name: str  # What `--model` takes.
    title: str
    place: str
    folder: Path | None = None  # Of a model in safetensors.

    def contents(self) -> Contents:
        """Raises InputError for a model that cannot be trained."""
        if self.folder:
            return _of_safetensors(self.name, self.folder)
        return _of_gguf(self.name, tuple(map(checksums.stamp_of, GgufFiles(self.name).weight_files)))


def all_installed() -> list[Installed]:
    found = [Installed(ollama.PREFIX + name, name, "Ollama") for name in ollama.manifests()]
    host = remembered.read("textgen")
    for place, folder in {
        "LM Studio": lm_studio.models_folder(),
        "text-generation-webui": host and host["models"],
    }.items():
        found += _in_folder(Path(folder), place) if folder else []
    return [*found, *_in_hub_cache()]


def _in_folder(folder: Path, place: str, depth: int = 0) -> Iterator[Installed]:
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:  # It is a file, or on a drive that is not connected.
        return
    if depth and "config.json" in names and refusals.has_safetensors(names):
        yield Installed(str(folder), folder.name, place, folder)
    yield from (Installed(str(folder / name), Path(name).stem, place) for name in sources.models_among(names))
    for name in names if depth < _MOST_DEPTH else ():
        yield from _in_folder(folder / name, place, depth + 1)


def _in_hub_cache() -> Iterator[Installed]:
    for name in downloads.models():
        if snapshot := downloads.snapshot_with_weights(name):
            yield Installed(name, name.rpartition("/")[2], "Hub cache", snapshot)
        files = sorted({file for snapshot in downloads.snapshots(name) for file in _whole_ggufs(snapshot)})
        yield from (Installed(f"{name}:{sources.tag_of(file, files)}", Path(file).stem, "Hub cache") for file in files)


def _whole_ggufs(snapshot: Path) -> list[str]:
    models = sources.models_among(map(hub_compat.name_in_repository, snapshot.rglob("*.gguf")))
    return [file for file in models if all((snapshot / part).exists() for part in sources.parts_of(file))]


def _of_safetensors(name: str, folder: Path) -> Contents:
    config, files = read_json(folder / "config.json"), SafetensorsFiles(folder)
    refusals.require_trainable(name, folder, [path.name for path in folder.iterdir()], config)
    tensors = files.tensors()
    kind = formats.stored_quantisation(config) or max(tensors.values(), key=lambda span: span.num_bytes).dtype
    return Contents(kind.upper(), sum(path.stat().st_size for path in files.weight_files), config, tensors)


@lru_cache(maxsize=256)
def _of_gguf(name: str, stamps: tuple[checksums.Stamp, ...]) -> Contents:
    """The result is kept while the files' `stamps` stay the same."""
    files = GgufFiles(name)
    header = files.header
    config = {
        "num_attention_heads": header.get("attention.head_count"),
        "num_key_value_heads": header.get("attention.head_count_kv"),
        "head_dim": header.get("attention.key_length"),
        "num_experts_per_tok": header.get("expert_used_count"),
        **formats.GGUF_MARK,
    }
    tensors: dict[str, Span] = {
        name: GgufSpan(entry.path, entry.offset, entry.kind.name, entry.shape) for name, entry in header.tensors.items()
    }
    return Contents(files.type_name, sum(size for size, *_ in stamps), config, tensors)
