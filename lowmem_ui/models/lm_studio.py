"""Finds the folder in which LM Studio keeps its models, as LM Studio's own tools do."""

import json
from contextlib import suppress
from pathlib import Path


def models_folder() -> Path | None:
    for home in _homes():
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
        if (home / "models").is_dir():
            return home / "models"
    return None


def _homes() -> list[Path]:
    homes = [Path.home() / ".cache" / "lm-studio", Path.home() / ".lmstudio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    return homes
