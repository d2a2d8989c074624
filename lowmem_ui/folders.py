"""Where runs, exports and caches live. `LOWMEM_HOME` moves all of them."""

import itertools
import os
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]
SAMPLE_DATA = Path(__file__).parent / "samples" / "captain.jsonl"


def home() -> Path:
    chosen = os.environ.get("LOWMEM_HOME")
    return typed_path(chosen) if chosen else platformdirs.user_data_path("lowmem_ui", appauthor=False)


def runs() -> Path:
    return home() / "runs"


def exports() -> Path:
    return home() / "exports"


def cache() -> Path:
    return home() / "cache"


def unused(parent: Path, name: str) -> Path:
    """`name` in `parent`, with a number after it if it is taken."""
    candidates = (parent / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def typed_path(text: PathLike) -> Path:
    """The absolute path that a user means, also when it is pasted in quotes as Explorer copies it."""
    return Path(os.path.normpath(Path(os.fspath(text).strip().strip("\"'")).expanduser().absolute()))
