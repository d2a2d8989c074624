"""Every reach into the internals of huggingface_hub. tests/models/test_hub_compat.py holds each to its contract.

Its cache is laid out as `models--owner--name/snapshots/COMMIT/FILE`, where a file is a link into `blobs/`. We read
and write that layout, so that a download can go on where it broke and other programs still find the result.
"""

import glob
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hf

# Its own downloads use these, and the top-level package does not offer them.
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status  # type: ignore[attr-defined]

__all__ = ["build_hf_headers", "disable_progress_bars", "hf_raise_for_status"]


def weight_files(cache: Path, name: str | None = None) -> Iterator[Path]:
    """Return the weight files of every revision of one model, or of all models."""
    return cache.glob(f"{_folder_name(glob.escape(name) if name else '*')}/snapshots/*/model*.safetensors")


def gguf_files(cache: Path, name: str | None = None) -> Iterator[Path]:
    """Return the GGUF files of every revision of one model, or of all models."""
    return cache.glob(f"{_folder_name(glob.escape(name) if name else '*')}/snapshots/*/**/*.gguf")


def snapshots(cache: Path, name: str) -> Iterator[Path]:
    return cache.glob(f"{_folder_name(glob.escape(name))}/snapshots/*")


def snapshot_in(cache: Path, name: str, revision: str) -> Path:
    return cache / _folder_name(name) / "snapshots" / revision


def _folder_name(name: str) -> str:
    return f"models--{name.replace('/', '--')}"


def snapshot_holding(path: Path) -> Path:
    """The folder of the revision that a file belongs to. The file may lie in a folder within it."""
    return next(folder for folder in path.parents if folder.parent.name == "snapshots")


def name_in_repository(path: Path) -> str:
    return path.relative_to(snapshot_holding(path)).as_posix()


def model_folder(snapshot: Path) -> Path:
    """The folder that holds all of a model's revisions."""
    return snapshot.parents[1]


def model_name(snapshot: Path) -> str:
    return model_folder(snapshot).name.removeprefix("models--").replace("--", "/")


def blob_of(snapshot: Path, checksum: str) -> Path:
    return model_folder(snapshot) / "blobs" / Path(checksum).name


def is_cut_short(error: BaseException) -> bool:
    """Whether a download ended early. The library says so with a plain OSError."""
    return isinstance(error, OSError) and str(error).startswith("Consistency check failed")


def refuse_endless_redirects(url: str, timeout_seconds: float) -> None:
    """Raise if `url` redirects without end, as a Wi-Fi sign-in page may. Releases before 2 would follow it for ever."""
    if hf.__version__.startswith("1."):
        response = hf.get_session().head(
            url, headers=build_hf_headers(), follow_redirects=True, timeout=timeout_seconds
        )
        if response.status_code == 429 or response.status_code >= 500:  # A busy Hub must not be asked again at once.
            hf_raise_for_status(response)
