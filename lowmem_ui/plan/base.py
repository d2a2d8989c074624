"""The base model: the frozen model that an adapter is trained against, found by Hub name or by folder."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from lowmem_ui import folders, jobs
from lowmem_ui.errors import InputError
from lowmem_ui.plan import downloads, hub, outages
from lowmem_ui.plan.headers import Span, read_header

CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SYSTEM_PROMPT = "system_prompt.txt"  # Beside an adapter whose chats all had the same one.
INDEX = "model.safetensors.index.json"
_SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class Base:
    """`name` is a Hub name and `revision` its commit, or an absolute path and a fingerprint of the weights there."""

    name: str
    revision: str

    @property
    def is_local(self) -> bool:
        return bool(PureWindowsPath(self.name).anchor)  # Which is true of either system's absolute paths.

    @property
    def public_name(self) -> str:
        """For files that may be shared, which should not say where a user keeps their models."""
        return Path(self.name).name if self.is_local else self.name

    @cached_property
    def folder(self) -> Path:
        """Holds the config and the tokenizer, and after `download` the weights."""
        if not self.is_local:
            return downloads.snapshot_of(self.name, self.revision) or hub.fetch_small_files(self.name, self.revision)[0]
        if not Path(self.name).is_dir():
            raise InputError(f"The model folder {self.name} is gone. Put it back, or name its new place with --base.")
        if find_base(self.name) != self:
            raise InputError(f"The weights in {self.name} have changed since the run began. Put the old ones back.")
        return Path(self.name)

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
        """Every tensor of the model. Headers of files that are not here yet are read from the Hub."""
        spans: dict[str, Span] = {}
        for path in self.weight_files:
            spans |= self._header(path) if path.exists() else hub.remote_header(self.name, self.revision, path.name)
        return spans

    @cached_property
    def _header(self) -> Callable[[Path], dict[str, Span]]:
        return cache(read_header)

    def read(self, span: Span) -> bytes:
        """A few rows of a tensor, from the Hub if its file is not here yet."""
        if not span.path.is_absolute():
            return hub.remote_bytes(self.name, self.revision, span)
        with span.path.open("rb") as file:
            file.seek(span.offset)
            return file.read(span.num_bytes)

    def download_bytes(self) -> int:
        """The size of the weight files that are not here yet."""
        missing = {path.name for path in self.weight_files if not path.exists()}
        return sum(span.num_bytes for span in self.tensors().values() if span.path.name in missing)

    def download(self, on_progress: Callable[[int, int], None]) -> None:
        if not self.is_local:
            hub.download(self.name, self.revision, self.weight_files, on_progress)

    def download_in_job(self, send: jobs.Send) -> None:
        with outages.transferring_in_job(send):
            self.download(jobs.progress(send, "Downloading the base"))

    def quantised_folder(self, quant: str) -> Path:
        return folders.cache() / "quantised" / f"{Path(self.name).name}-{self.revision[:16]}-{quant}"


def typed_name(model: str) -> str:
    """A model's name or path, also when it is pasted as a link or in quotes."""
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
    has_weights = "model.safetensors" in files or INDEX in files
    if not has_weights and any(file.lower().endswith(".gguf") for file in files):
        raise _gguf_refusal(name)
    if not has_weights and "adapter_config.json" in files:
        raise InputError(f"{name} is an adapter, not a model. Give the base model that its adapter_config.json names.")
    if "config.json" not in files:
        raise InputError(f"{name} has no config.json, so it is not a transformers model. Check the name or folder.")
    if quantisation := read_json(folder / "config.json").get("quantization_config"):
        method = quantisation.get("quant_method", "bitsandbytes")
        if method != "bitsandbytes":
            raise InputError(
                f"{name} is quantised with {method.upper()}, which cannot be trained. "
                "Choose the original model, with quant nf4 if memory is short, or a bitsandbytes 4-bit copy."
            )
    if not has_weights and folder == Path(name):
        raise _safetensors_refusal(name)
    if not has_weights and any(file.endswith((".bin", ".pt", ".pth", ".onnx", ".h5")) for file in files):
        raise _safetensors_refusal(name)


def _gguf_refusal(name: str) -> InputError:
    return InputError(
        f"{name} is a GGUF model, which can be run but not trained. "
        "Choose the original safetensors model; the GGUF's page names it as its base model."
    )


def _safetensors_refusal(name: str) -> InputError:
    return InputError(f"{name} has no model.safetensors. Choose a copy of the model in the safetensors format.")


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    return [folder / Path(name).name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]


def _fingerprint(files: list[Path]) -> str:
    """Tells weights apart by a sample of every tensor, so that it survives a copy and takes no time."""
    digest = hashlib.sha256()
    for path in files:
        if not path.exists():
            raise InputError(f"{path} is missing, though the model's index lists it. Download the model again.")
        with path.open("rb") as file:
            for name, span in read_header(path).items():
                file.seek(span.offset + span.num_bytes // 2)
                digest.update(f"{name}{span.shape}".encode() + file.read(min(_SAMPLE_BYTES, span.num_bytes // 2)))
    return digest.hexdigest()[:40]
