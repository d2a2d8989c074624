"""Writing, verifying and pruning checkpoint folders. One is trusted only if it matches its manifest, written last."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from lowmem_ui import checksums, folders, system
from lowmem_ui.models.base import CHAT_TEMPLATE, GENERATION_CONFIG, SYSTEM_PROMPT

MANIFEST = "manifest.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"
EVENTS = "events.jsonl"  # A backup keeps a copy of the run's event log in each checkpoint.
ADAPTER_NAMES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHAT_TEMPLATE, GENERATION_CONFIG, SYSTEM_PROMPT)
_OWN_NAMES = (*ADAPTER_NAMES, MANIFEST, OPTIMIZER, PROGRESS, EVENTS)
_NUM_KEPT = 2

Pieces = Iterable[bytes | memoryview]


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def listed(folder: Path) -> list[Path]:
    """Return the checkpoints, oldest first, including damaged ones. Copies that the user has renamed are ignored."""
    return sorted((path for path in folder.glob("step-*") if path.name[5:].isdecimal()), key=step_of)


def commit(target: Path, files: Mapping[str, Pieces]) -> None:
    """Write a folder so that it appears whole or not at all."""
    target.parent.mkdir(exist_ok=True)
    with system.drafting(target) as draft:
        manifest = {name: write_pieces(draft / name, pieces) for name, pieces in files.items()}
        write_pieces(draft / MANIFEST, [json.dumps(manifest, indent=2).encode()])
        remove(target)
        system.publish(draft, target)


def is_whole(checkpoint: Path, *, thorough: bool = True) -> bool:
    """Whether a checkpoint's files match its manifest. Without `thorough`, only sizes are compared, which is quick."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        return bool(manifest) and all(
            (checkpoint / name).stat().st_size == entry["bytes"]
            and (not thorough or checksums.compute(checkpoint / name) == entry["sha256"])
            for name, entry in manifest.items()
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def newest_whole(folder: Path) -> Path | None:
    return next(filter(is_whole, reversed(listed(folder))), None)


def prune(folder: Path, just_saved: Path) -> None:
    """Keep the two newest good checkpoints. What cannot be removed now is tried again after the next save."""
    older = [path for path in reversed(listed(folder)) if step_of(path) < step_of(just_saved)]
    kept = [just_saved]
    for path in older:
        if len(kept) < _NUM_KEPT and is_whole(path):
            kept.append(path)
    for path in [*listed(folder), *folder.glob(".*.partial")]:
        if path.name not in {each.name for each in kept}:
            with contextlib.suppress(OSError):
                (system.remove_folder if path.suffix == ".partial" else remove)(path)


def remove(checkpoint: Path, remove_file: Callable[[Path], None] = system.remove_file) -> None:
    """Delete a checkpoint. Any files that the user has put into it are moved to a sibling folder."""
    if checkpoint.is_symlink():
        checkpoint.unlink()
    elif checkpoint.exists():
        own = set(_OWN_NAMES)  # Its manifest may be damaged, or may never have been written.
        with contextlib.suppress(OSError, ValueError, TypeError):
            own |= set(json.loads((checkpoint / MANIFEST).read_bytes()))
        paths = sorted(checkpoint.iterdir(), key=lambda path: path.name == MANIFEST)
        ours = [path for path in paths if path.name in own or folders.is_litter(path)]
        for path in ours:
            remove_file(path)
        if len(ours) < len(paths):
            system.rename(checkpoint, folders.unused(checkpoint.parent, f"your-files-from-{checkpoint.name}"))
        else:  # Windows goes on listing a deleted file for as long as another process has it open.
            system.retry_while_locked(checkpoint.rmdir, OSError if system.IS_WINDOWS else PermissionError)


def write_pieces(path: Path, pieces: Pieces) -> dict[str, int | str]:
    """Write and sync a file, and return its manifest entry: its size and its SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        system.sync_file(file)
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}
