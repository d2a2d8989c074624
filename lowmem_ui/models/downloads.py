"""Finds downloaded Hub models, in huggingface_hub's usual cache or in folders that the user chose."""

import re
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hf

from lowmem_ui import drives, remembered, system
from lowmem_ui.errors import InputError
from lowmem_ui.models import hub_compat

_WRITES_TEXT = re.compile(rb'CausalLM|LMHead|"(Gemma|Qwen3_5|Mistral3)\w*ForConditionalGeneration')


def chosen_folder() -> str:
    """Return the folder chosen for new downloads, or "" for the usual cache."""
    return next(iter(_chosen()), None) or ""


def choose_folder(folder: Path | None) -> None:
    """Set the folder for new downloads. Earlier folders are remembered, so that their models are still found."""
    try:
        if folder:
            _require_drive(folder)
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made ({error.strerror}). Check that its drive is connected.") from None
    remembered.write("downloads", list(dict.fromkeys([folder and str(folder), *_chosen()])))


def models() -> dict[str, Path]:
    """Return the downloaded language models by name, each with the folder that holds all its revisions."""
    found = {}
    for cache in reversed(_caches()):
        for weights in hub_compat.weight_files(cache):
            config = weights.with_name("config.json")
            if config.exists() and _WRITES_TEXT.search(config.read_bytes()):
                found[hub_compat.model_name(weights.parent)] = hub_compat.model_folder(weights.parent)
        for snapshot in map(hub_compat.snapshot_holding, hub_compat.gguf_files(cache)):
            found[hub_compat.model_name(snapshot)] = hub_compat.model_folder(snapshot)
    return dict(sorted(found.items()))


def cache_of(name: str) -> Path:
    """Return the cache that holds the model's weights, or else the one that new downloads go to."""
    finders = (hub_compat.weight_files, hub_compat.gguf_files)
    holding = (cache for cache in _caches() if any(any(find(cache, name)) for find in finders))
    return next(holding, None) or _require_drive(_caches()[0])


def _require_drive(folder: Path) -> Path:
    if not folder.exists() and (place := drives.absent_drive(folder)):
        raise InputError(f"Downloads go to {folder}, and no drive is mounted at {place}. Mount it, or choose another.")
    return folder


def snapshot_of(name: str, revision: str | None) -> Path | None:
    config = hf.try_to_load_from_cache(name, "config.json", cache_of(name), revision)
    return Path(config).parent if isinstance(config, str) else None


def snapshots(name: str) -> list[Path]:
    """Return the folder of each revision of which anything is downloaded, the latest first."""
    found = (path for cache in _caches() for path in hub_compat.snapshots(cache, name))
    return sorted(found, key=lambda path: (path.stat().st_mtime, path.name), reverse=True)


def snapshot_with_weights(name: str) -> Path | None:
    """Return the folder of the newest revision with downloaded weights, which need not be the Hub's newest."""
    weights = hub_compat.weight_files(cache_of(name), name)
    snapshots = {path.parent for path in weights if path.with_name("config.json").exists()}
    return max(snapshots, key=lambda each: (each == snapshot_of(name, None), each.stat().st_mtime), default=None)


def delete(folder: Path) -> None:
    """Delete a downloaded model through huggingface_hub, which may keep its bytes in a store shared by all models."""
    cache = hf.scan_cache_dir(folder.parent)
    own = replace(cache, repos=frozenset(repo for repo in cache.repos if repo.repo_path.name == folder.name))
    own.delete_revisions(*(revision.commit_hash for repo in own.repos for revision in repo.revisions)).execute()
    system.remove_folder(folder)


def _chosen() -> list[str | None]:
    return list(remembered.read("downloads") or [])


def _caches() -> list[Path]:
    return [Path(folder or hf.constants.HF_HUB_CACHE) for folder in [*_chosen(), None]]
