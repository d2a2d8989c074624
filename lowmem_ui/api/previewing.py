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

_HIGH_RATES = {
    "dpo": (1e-4, "preferences", "prefer-better-answers"),
    "text": (5e-4, "plain text", "write-like-these-texts"),
}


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
    result: Preview = FoundData(data, eval_data, recipe).survey(base_for(model, recipe) if model else None)["preview"]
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
    found = FoundData(data, None, recipe)
    for message in _run(found.request("examples", base_for(model, recipe) if model else None)):
        if "example" in message:
            yield message["example"]
        for warning in found.warnings + message["warnings"] if "warnings" in message else []:
            on_warning(warning)


def columns(data: Data, **settings: Any) -> list[str]:
    """The names of the data's columns, to choose `prompt_column` and its like from."""
    (message,) = _run(FoundData(data, None, parse_settings(None, settings)[0]).request("columns", None))
    return list(message["columns"])


def speakers(data: Data, **settings: Any) -> dict[str, int]:
    """Who writes in a chat history and how many messages, to choose `speaker` from. Empty for other data."""
    (message,) = _run(FoundData(data, None, parse_settings(None, settings)[0]).request("speakers", None))
    return dict(message["speakers"])


class FoundData:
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
            result = json.loads(_cached(json.dumps(self.request("preview", base)), stamps))
        obstacle = base and (gguf_obstacle(base.config) or result["gguf_obstacle"])
        result["preview"]["warnings"] += [*self.warnings, *filter(None, [obstacle, self._rate_warning(result)])]
        return result

    def _rate_warning(self, survey: jobs.Message) -> str | None:
        """The rate that suits a few dozen chats is easily left in place for data of another kind."""
        kind = "dpo" if survey["preview"]["method"] == "dpo" else "chats" if survey["has_chats"] else "text"
        if kind not in _HIGH_RATES or self._recipe.lr <= _HIGH_RATES[kind][0]:
            return None
        _, data, preset = _HIGH_RATES[kind]
        return (
            f"For {data}, a learning rate of {self._recipe.lr:g} is high enough to wear down the model's fluency. "
            f"The preset {preset} suits this data."
        )


@lru_cache(maxsize=8)
def _cached(request: str, stamps: object) -> str:
    return json.dumps(*_run(json.loads(request)))


def _run(request: jobs.Message) -> Iterator[jobs.Message]:
    return jobs.messages("lowmem_ui.data.prepare", request, title="Reading the data")
