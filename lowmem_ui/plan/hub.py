"""The Hugging Face Hub: a model's small files at once, its headers on request, its weights when a run needs them."""

import contextlib
import functools
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import filelock
import huggingface_hub as hf
from huggingface_hub import errors as hf_errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from lowmem_ui import system
from lowmem_ui.errors import InputError
from lowmem_ui.plan import downloads
from lowmem_ui.plan.headers import Span, require_known_types
from lowmem_ui.words import in_words

_TIMEOUT_SECONDS = 15
_PAUSES_SECONDS = (1, 5, 20, 60)
# What a model needs beside its weights and config.json, and what an export carries over.
COMPANION_PATTERNS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
)


def log_in(token: str) -> str:
    """Keep a token where `hf auth login` does. Returns the account's name."""
    try:
        hf.login(token := token.strip())
        return str(hf.whoami(token)["name"])
    except Exception:  # Its message could hold the token.
        raise InputError(
            "The Hub did not accept that token, or cannot be reached. Copy one from huggingface.co/settings/tokens."
        ) from None


def fetch_small_files(name: str, revision: str | None = None) -> tuple[Path, list[str]]:
    """The model's folder in the Hub's cache, holding all but its weights, and the names of all its files."""
    try:
        with _explained(name), disable_progress_bars():
            info = hf.model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
            wanted = ["config.json", "model.safetensors.index.json", *COMPANION_PATTERNS]
            folder = Path(
                hf.snapshot_download(name, revision=revision, allow_patterns=wanted, cache_dir=downloads.cache_of(name))
            )
            _link_unchanged_weights(folder, info.siblings or [])
            return folder, [file.rfilename for file in info.siblings or []]
    except _UnreachableError:
        if cached := downloads.snapshot_of(name, revision):
            return cached, [path.name for path in cached.iterdir()]
        raise


def _link_unchanged_weights(snapshot: Path, files: Sequence[Any]) -> None:
    """A new commit often changes only the README, and must not cost the whole download again."""
    for file in files:
        if (
            file.lfs
            and (blob := _blob(snapshot, file.lfs.sha256)).is_file()
            and file.rfilename.endswith(".safetensors")
        ):
            with contextlib.suppress(OSError):
                _link(blob, snapshot / file.rfilename)


def _blob(snapshot: Path, checksum: str) -> Path:
    return snapshot.parents[1] / "blobs" / Path(checksum).name


def _link(blob: Path, path: Path) -> None:
    path.symlink_to(os.path.relpath(blob, path.parent))


@functools.cache
def remote_header(name: str, revision: str, file: str) -> dict[str, Span]:
    """Types and shapes of a file that is not downloaded. The spans' offsets count from the header's end."""
    with _explained(name):
        header = hf.parse_safetensors_file_metadata(name, file, revision=revision)
    spans = {key: Span(Path(file), t.data_offsets[0], t.dtype, tuple(t.shape)) for key, t in header.tensors.items()}
    require_known_types(spans)
    return spans


def remote_bytes(name: str, revision: str, span: Span) -> bytes:
    def fetch(start: int, num_bytes: int) -> bytes:
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{start + num_bytes - 1}"}
        url = hf.hf_hub_url(name, span.path.name, revision=revision)
        return hf.get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS).raise_for_status().content

    with _explained(name):
        return fetch(8 + int.from_bytes(fetch(0, 8), "little") + span.offset, span.num_bytes)


def dataset_files(name: str) -> dict[str, int]:
    """Each file's size. With no network, those that were downloaded before."""
    try:
        with _explained(name, "data set"):
            info = hf.dataset_info(name, files_metadata=True, timeout=_TIMEOUT_SECONDS)
            return {file.rfilename: file.size or 0 for file in info.siblings or []}
    except _UnreachableError:
        with contextlib.suppress(hf_errors.LocalEntryNotFoundError):
            folder = Path(hf.snapshot_download(name, repo_type="dataset", local_files_only=True, allow_patterns=[]))
            return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*.*")}
        raise


def fetch_dataset_file(name: str, file: str) -> Path:
    with _explained(name, "data set"), disable_progress_bars():
        return Path(hf.hf_hub_download(name, file, repo_type="dataset"))


def download(name: str, revision: str, targets: list[Path], on_progress: Callable[[int, int], None]) -> None:
    """Fetch weight files into the Hub's cache. huggingface_hub discards a broken download; this one goes on from it."""
    with _explained(name), disable_progress_bars():
        urls = {path: hf.hf_hub_url(name, path.name, revision=revision) for path in targets if not path.exists()}
        files = {path: hf.get_hf_file_metadata(url) for path, url in urls.items()}
        total_bytes, done_bytes = sum(file.size or 0 for file in files.values()), 0
        for path, file in files.items():
            partial = path.with_name(f"{path.name}.partial")
            with filelock.FileLock(path.with_name(f"{path.name}.lock")):
                if not path.exists():
                    _require_room(partial, total_bytes - done_bytes)
                    if (file.size or 0) > hf.constants.MAX_HTTP_DOWNLOAD_SIZE:  # Served only over Xet.
                        hf.hf_hub_download(name, path.name, revision=revision, cache_dir=downloads.cache_of(name))
                    else:
                        with _WatchedFile(partial, on_progress, done_bytes, total_bytes) as output:
                            _fetch(urls[path], output, file.size)
                        _require_checksum(partial, file.etag)
                        _put_in_place(partial, path, file.etag)
            done_bytes += file.size or 0


def _fetch(url: str, output: "_WatchedFile", size: int | None) -> None:
    """huggingface_hub tries again after a lost connection, but not after an error of the server's."""
    for pause_seconds in (*_PAUSES_SECONDS, None):
        try:
            http_get(
                url, cast(BinaryIO, output), resume_size=output.tell(), headers=build_hf_headers(), expected_size=size
            )
        except hf_errors.HfHubHTTPError as error:
            if pause_seconds is None or (_status_of(error) or 0) < 500:
                raise
            for _ in range(pause_seconds):
                output.report()  # Which is also when the caller may stop it.
                time.sleep(1)
        else:
            break
    system.sync_file(output)


def _put_in_place(partial: Path, path: Path, checksum: str | None) -> None:
    """As huggingface_hub does: under its checksum, which revisions share, unless the system has no links."""
    blob = _blob(path.parent, checksum or path.name)
    blob.parent.mkdir(exist_ok=True)
    try:
        _link(blob, path)
    except OSError:
        blob = path
    system.rename(partial, blob)


class _WatchedFile(io.BufferedWriter):
    def __init__(self, path: Path, on_progress: Callable[[int, int], None], earlier_bytes: int, total_bytes: int):
        super().__init__(io.FileIO(path, "ab"))
        self.report: Callable[[], None] = lambda: on_progress(earlier_bytes + self.tell(), total_bytes)

    def write(self, chunk: Any, /) -> int:
        written = super().write(chunk)
        self.report()
        return written


def _require_room(partial: Path, needed_bytes: int) -> None:
    needed_bytes -= partial.stat().st_size if partial.exists() else 0
    free_bytes = shutil.disk_usage(partial.parent).free
    if needed_bytes > free_bytes:
        raise InputError(
            f"The download needs {in_words(needed_bytes)}, and the disk holding {partial.parent} has "
            f"{in_words(free_bytes)} free. Free some space, or send downloads to another drive, "
            "on the page or with HF_HOME."
        )


def _require_checksum(partial: Path, etag: str | None) -> None:
    if etag and len(etag) == 64:  # The Hub tags large files with their SHA-256.
        with partial.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != etag:
            partial.unlink()
            raise InputError(f"{partial.stem} arrived damaged and was deleted. Try again to download it afresh.")


def _status_of(error: BaseException | None) -> int | None:
    """huggingface_hub may wrap the Hub's refusal in an error that speaks only of the connection."""
    while error:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


class _UnreachableError(InputError):
    pass


@contextlib.contextmanager
def _explained(name: str, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except hf_errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{'datasets/' * (kind != 'model')}{name}, "
            "then set HF_TOKEN to an access token or run `hf auth login`."
        ) from None
    except hf_errors.HFValidationError:
        is_ollamas = re.fullmatch(r"[\w./-]{2,}:[\w.-]+", name)
        hint = "Ollama's models cannot be trained; give the original's Hub name." if is_ollamas else "Check it."
        raise InputError(f"{name!r} is neither a folder nor a Hub name such as Qwen/Qwen3-0.6B. {hint}") from None
    except Exception as error:
        if (status := _status_of(error)) == 403:
            raise InputError(
                f"The Hub does not let your token read {name}. At huggingface.co/settings/tokens, allow it to read "
                "gated repositories, or make a token of the kind Read and give that to HF_TOKEN or `hf auth login`."
            ) from None
        if status in (401, 404):
            raise InputError(
                f"{name} was not found: it does not exist here, and the Hub has no such {kind} that you may read. "
                "Check the spelling; a Hub name begins with its owner, as in Qwen/Qwen3-0.6B. "
                "For a private one, set HF_TOKEN or run `hf auth login`."
            ) from None
        # huggingface_hub lets the errors of its HTTP library through, and changes that library between releases.
        from_network = any(kind.__module__.startswith("httpx") for kind in type(error).__mro__)
        if from_network or isinstance(error, hf_errors.OfflineModeIsEnabled | hf_errors.LocalEntryNotFoundError):
            raise _UnreachableError(
                f"{name} is not downloaded yet, and the Hub cannot be reached ({type(error).__name__}). "
                f"Check the network connection and try again, or give a folder that holds the {kind}."
            ) from None
        raise
