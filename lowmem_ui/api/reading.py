"""Looking at data. It is read in a process of its own, by the code that feeds training."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from lowmem_ui import folders, jobs
from lowmem_ui.api.choosing import base_for, parse_settings
from lowmem_ui.data.examples import Example
from lowmem_ui.data.preview import Preview
from lowmem_ui.data.sources import Data, find_files
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.base import Base
from lowmem_ui.plan.exporting import gguf_obstacle
from lowmem_ui.plan.settings import DATA_SETTINGS, Recipe


def sample_data() -> str:
    """The path of a small data set that teaches a model to answer like a ship's captain."""
    return str(folders.SAMPLE_DATA)


def preview(
    data: Data,
    model: PathLike | None = None,
    *,
    eval_data: Data | None = None,
    preset: str | None = None,
    **settings: Any,
) -> Preview:
    """What would be learned from `data`: a file, a folder, a data set on the Hub, or a list of those."""
    recipe, _ = parse_settings(preset, settings)
    result: Preview = Reading(data, eval_data, recipe).survey(base_for(model, recipe) if model else None)["preview"]
    return result


def examples(
    data: Data,
    model: PathLike | None = None,
    *,
    preset: str | None = None,
    on_warning: Callable[[str], None] = lambda text: None,
    **settings: Any,
) -> Iterator[Example]:
    """Every example, in order. With a model, they have the tokens and labels that training sees."""
    recipe, _ = parse_settings(preset, settings)
    reading = Reading(data, None, recipe)
    for message in _run(reading.request("examples", base_for(model, recipe) if model else None)):
        if "example" in message:
            yield message["example"]
        for warning in reading.warnings + message["warnings"] if "warnings" in message else []:
            on_warning(warning)


def columns(data: Data, **settings: Any) -> list[str]:
    """The names of the data's columns, to choose `prompt_column` and its like from."""
    (message,) = _run(Reading(data, None, parse_settings(None, settings)[0]).request("columns", None))
    return list(message["columns"])


def speakers(data: Data, **settings: Any) -> dict[str, int]:
    """Who writes in a chat history and how many messages, to choose `speaker` from. Empty for other data."""
    (message,) = _run(
        Reading(data, None, parse_settings(None, {**settings, "speaker": None})[0]).request("speakers", None)
    )
    return dict(message["speakers"])


class Reading:
    """Data whose files have been found."""

    def __init__(self, data: Data, eval_data: Data | None, recipe: Recipe) -> None:
        self.files, self.warnings = find_files(data)
        self._eval_files = find_files(eval_data)[0] if eval_data else []
        self._recipe = recipe

    def request(self, task: str, base: Base | None) -> jobs.Message:
        return {
            "task": task,
            "base": base and asdict(base),
            "recipe": self._recipe.model_dump(include=DATA_SETTINGS),
            "files": list(map(str, self.files)),
            "eval_files": list(map(str, self._eval_files)),
        }

    def survey(self, base: Base | None, store_in: Path | None = None) -> jobs.Message:
        """The preview and the rows' lengths. Unless it stores, it is remembered: a plan asks at each change."""
        if store_in:
            (result,) = _run({**self.request("store", base), "folder": str(store_in)})
        else:
            inputs = [*self.files, *self._eval_files, *(base.folder.glob("*.j*") if base else [])]
            stamps = tuple((stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, inputs))
            result = json.loads(_remembered(json.dumps(self.request("preview", base)), stamps))
        obstacle = base and (gguf_obstacle(base.config) or result["gguf_obstacle"])
        result["preview"]["warnings"] += [*self.warnings, *filter(None, [obstacle])]
        return result


@lru_cache(maxsize=8)
def _remembered(request: str, stamps: object) -> str:
    return json.dumps(*_run(json.loads(request)))


def _run(request: jobs.Message) -> Iterator[jobs.Message]:
    return jobs.messages("lowmem_ui.data.prepare", request, title="Reading the data")
