"""Fetches from the Hub: a model's small files at once, its headers on request, its weights when a run needs them."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import filelock
import huggingface_hub as hf
from huggingface_hub import errors as hf_errors

from lowmem_ui import folders, proxies, system
from lowmem_ui.errors import InputError
from lowmem_ui.models import downloads, outages, transfer
from lowmem_ui.models.headers import MAX_HEADER_BYTES, Span, parse_header
from lowmem_ui.models.hub_compat import (
    blob_of,
    disable_progress_bars,
    model_folder,
    name_in_repository,
    refuse_endless_redirects,
    snapshot_holding,
)
from lowmem_ui.models.outages import retry_through_outage

_TIMEOUT_SECONDS = 15
_USUAL_HEADER_BYTES = 100_000
_T = TypeVar("_T")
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
    proxies.prepare()
    try:
        hf.login(token := token.strip())
        return str(hf.whoami(token)["name"])
    except Exception:  # Its message could hold the token.
        raise InputError(
            "The Hub did not accept that token, or cannot be reached. Copy one from huggingface.co/settings/tokens."
        ) from None


def fetch_small_files(name: str, revision: str | None = None) -> tuple[Path, list[str]]:
    """Download all but a model's weights. Return its folder in the Hub's cache and the names of all its files."""

    def listed(snapshot: Path | None) -> tuple[Path, list[str]] | None:
        return (snapshot, [path.name for path in snapshot.iterdir()]) if snapshot else None

    try:
        downloaded = None if revision else listed(downloads.snapshot_with_weights(name))
        return _ask(name, "model", partial(_fetch_small_files, name, revision), downloaded)
    except _UnreachableError:
        if cached := listed(downloads.snapshot_of(name, revision)):
            return cached
        raise


def _fetch_small_files(name: str, revision: str | None) -> tuple[Path, list[str]]:
    info = _info(hf.model_info, name, revision)
    files, cache = [file.rfilename for file in info.siblings or []], downloads.cache_of(name)
    if "config.json" not in files:
        return cache, files
    patterns = ("model.safetensors.index.json", *COMPANION_PATTERNS)
    companions = [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
    for file in companions:
        hf.hf_hub_download(name, file, revision=info.sha, cache_dir=cache)
    # config.json comes last, since a snapshot that has it is assumed to have the other small files.
    folder = Path(hf.hf_hub_download(name, "config.json", revision=revision, cache_dir=cache)).parent
    if folder.name == info.sha:
        _link_unchanged_weights(folder, info.siblings or [])
        return folder, files
    # The listing is of another commit than the files: one was made just now, or a mirror's listing is out of date.
    for file in companions:
        with contextlib.suppress(hf_errors.EntryNotFoundError):
            hf.hf_hub_download(name, file, revision=folder.name, cache_dir=cache)
    return folder, files


def _link_unchanged_weights(snapshot: Path, files: Sequence[Any]) -> None:
    """Link weights that are already downloaded into a new snapshot, since a commit often changes only the README."""
    for file in files:
        if (
            file.lfs
            and (blob := blob_of(snapshot, file.lfs.sha256)).is_file()
            and file.rfilename.endswith(".safetensors")
        ):
            with contextlib.suppress(OSError):
                transfer.link(blob, snapshot / file.rfilename)


@functools.cache
def remote_header(name: str, revision: str, file: str) -> dict[str, Span]:
    """Read a weight file's header from the Hub, without downloading the file.

    It is kept on disk, since a model that was quantised as it arrived must later open without a network.
    """

    def read() -> bytes:
        url = hf.hf_hub_url(name, file, revision=revision)
        opening = transfer.read_range(url, 0, 8 + _USUAL_HEADER_BYTES)
        length = min(int.from_bytes(opening[:8], "little"), MAX_HEADER_BYTES)
        return opening[8 : 8 + length] if length <= _USUAL_HEADER_BYTES else transfer.read_range(url, 8, length)

    return parse_header(Path(file), kept(f"{name}@{revision}/{file}", partial(_ask, name, "model", read)))


def kept(subject: str, ask: Callable[[], bytes]) -> bytes:
    """Return an answer about one commit, which never changes and so is asked for only once."""
    path = folders.cache() / "hub-answers" / hashlib.sha256(subject.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        return path.read_bytes()
    answer = ask()
    with contextlib.suppress(OSError, ValueError):
        json.loads(answer)  # One that was cut short is not kept.
        path.parent.mkdir(parents=True, exist_ok=True)
        system.write_file(path, answer)
    return answer


def remote_bytes(name: str, revision: str, span: Span) -> bytes:
    url = hf.hf_hub_url(name, span.path.as_posix(), revision=revision)
    return _ask(name, "model", partial(transfer.read_range, url, span.offset, span.num_bytes))


def model_files(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return a model's commit, and the size of each of its files."""
    info = _ask(name, "model", partial(_info, hf.model_info, name, revision))
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or []}


def dataset_files(name: str) -> dict[str, int]:
    """Return the size of each file in a Hub data set.

    If the Hub does not answer, the last saved listing is used, so that a missing shard is still noticed.
    """
    listing = folders.cache() / "data-sets" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"

    def ask() -> dict[str, int]:
        sizes = {file.rfilename: file.size or 0 for file in _info(hf.dataset_info, name, None).siblings or []}
        with contextlib.suppress(OSError):
            listing.parent.mkdir(parents=True, exist_ok=True)
            system.write_file(listing, json.dumps(sizes).encode())
        return sizes

    last_listed: dict[str, int] | None = None
    with contextlib.suppress(OSError, ValueError):
        last_listed = json.loads(listing.read_bytes())
    try:
        return _ask(name, "data set", ask, last_listed)
    except _UnreachableError:  # Another program may have downloaded it.
        with contextlib.suppress(hf_errors.LocalEntryNotFoundError):
            folder = Path(hf.snapshot_download(name, repo_type="dataset", local_files_only=True, allow_patterns=[]))
            return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*.*")}
        raise


def fetch_dataset_file(name: str, file: str) -> Path:
    cached = hf.try_to_load_from_cache(name, file, repo_type="dataset")

    def fetch() -> str:
        refuse_endless_redirects(hf.hf_hub_url(name, file, repo_type="dataset"), _TIMEOUT_SECONDS)
        return hf.hf_hub_download(name, file, repo_type="dataset")

    return Path(_ask(name, "data set", fetch, cached if isinstance(cached, str) else None, is_large=True))


def _info(call: Callable[..., Any], name: str, revision: str | None) -> Any:
    try:
        return call(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    except (UnicodeDecodeError, KeyError, TypeError) as error:  # What came back is no description of a repository.
        raise outages.Intercepted from error


def download(name: str, revision: str, targets: list[Path], on_progress: Callable[[int, int], None]) -> None:
    """Fetch those of the weight files that are not in the Hub's cache yet."""
    missing = {path: name_in_repository(path) for path in targets if not path.exists()}
    urls = {path: hf.hf_hub_url(name, file, revision=revision) for path, file in missing.items()}
    files = {path: _ask(name, "model", partial(transfer.describe, url)) for path, url in urls.items()}
    total_bytes, done_bytes = sum(size for size, _ in files.values()), 0

    def report(num_bytes: int) -> None:
        on_progress(done_bytes + num_bytes, total_bytes)

    for path, (size, checksum) in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f"{path.name}.lock")), _explained(name, "model"):
            if not path.exists():
                transfer.require_room(path, total_bytes - done_bytes)
                if size > hf.constants.MAX_HTTP_DOWNLOAD_SIZE:  # Served only over Xet.
                    cache = model_folder(snapshot_holding(path)).parent
                    retry_through_outage(
                        partial(hf.hf_hub_download, name, missing[path], revision=revision, cache_dir=cache)
                    )
                else:
                    transfer.fetch(urls[path], path, size, checksum, report)
        done_bytes += size


class _UnreachableError(InputError):
    code = "unreachable"


def _ask(
    name: str, kind: str, request: Callable[[], _T], downloaded: _T | None = None, *, is_large: bool = False
) -> _T:
    """Make a Hub request, and turn its failures into messages for the user.

    If it fails or is refused, a `downloaded` result is returned at once. Without one, it is retried through an outage.
    """
    try:
        with _explained(name, kind):
            proxies.prepare()
            return request() if downloaded else retry_through_outage(request, is_large=is_large)
    except Exception:
        if downloaded:
            return downloaded
        raise


@contextlib.contextmanager
def _explained(name: str, kind: str) -> Iterator[None]:
    try:
        with disable_progress_bars():
            yield
    except proxies.UnusableNetworkSettings as error:
        raise _UnreachableError(str(error)) from None
    except hf_errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{'datasets/' * (kind != 'model')}{name}, "
            "then set HF_TOKEN to an access token or run `hf auth login`.",
            code="needs_token",
        ) from None
    except hf_errors.HFValidationError:
        raise InputError(f"{name!r} is neither a folder nor a Hub name such as Qwen/Qwen3-0.6B. Check it.") from None
    except Exception as error:
        outage, response = outages.outage_of(error), outages.response_of(error)
        status = None if outage or response is None else response.status_code
        if status == 403:
            raise InputError(
                f"The Hub does not let your token read {name}. At huggingface.co/settings/tokens, allow it to read "
                "gated repositories, or make a token of the kind Read and give that to HF_TOKEN or `hf auth login`.",
                code="needs_token",
            ) from None
        if status in (401, 404):
            raise InputError(
                f"{name} was not found: it does not exist here, and the Hub has no such {kind} that you may read. "
                "Check the spelling; a Hub name begins with its owner, as in Qwen/Qwen3-0.6B. "
                "For a private one, set HF_TOKEN or run `hf auth login`.",
                code="needs_token",
            ) from None
        if cause := outage.cause if outage else outages.lasting_cause(error):
            raise _UnreachableError(
                f"{name} is not downloaded yet, and the Hub cannot be reached ({cause}). "
                f"Check the network connection and try again, or give a folder that holds the {kind}."
            ) from None
        raise
