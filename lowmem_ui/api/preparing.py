"""Before a run: look at the data, plan, and start. Everything that can be refused is refused here."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lowmem_ui import folders, jobs
from lowmem_ui.data.examples import Example, read_examples
from lowmem_ui.data.read import require_readable
from lowmem_ui.data.tokens import HELD_OUT, TRAINING, RowFile, data_hash
from lowmem_ui.errors import InputError
from lowmem_ui.folders import PathLike
from lowmem_ui.plan import presets as preset_files
from lowmem_ui.plan.base import Base, find_base
from lowmem_ui.plan.exporting import gguf_obstacle
from lowmem_ui.plan.facts import context_length, stored_quantisation
from lowmem_ui.plan.forecast import Machine, Plan, forecast, this_machine
from lowmem_ui.plan.settings import Budget, Recipe, parse_both, parse_size
from lowmem_ui.runs import supervisor
from lowmem_ui.runs.doctor import library_versions
from lowmem_ui.runs.events import EventLog
from lowmem_ui.runs.folder import RunFolder, RunRecord, all_runs, creating, unused_path
from lowmem_ui.runs.status import read_status

_AUTO_MAX_LENGTH = 1024
_PREPARE = "lowmem_ui.data.prepare"


def sample_data() -> str:
    """The path of a small data set that teaches a model to answer like a ship's captain."""
    return str(folders.SAMPLE_DATA)


def presets() -> dict[str, dict[str, Any]]:
    """The settings of each preset that comes with the package, by name."""
    return {name: preset_files.load(name) for name in preset_files.names()}


def examples(
    data: PathLike, model: PathLike | None = None, *, preset: str | None = None, **settings: Any
) -> Iterator[Example]:
    """The examples of a data file, in order. With a model, they have the tokens and labels that training sees."""
    recipe, _ = _settings(preset, settings)
    if model is None:
        return (example for _, example in read_examples(folders.typed_path(data)))
    base, recipe = _base_and_recipe(model, recipe, data)
    messages = jobs.messages(_PREPARE, _prepare_request(base, recipe, data), title="Reading the data")
    return (message["example"] for message in messages if "example" in message)


def plan(
    model: PathLike,
    data: PathLike,
    *,
    eval_data: PathLike | None = None,
    preset: str | None = None,
    assume_ram: str | int | None = None,
    assume_vram: str | int | None = None,
    **settings: Any,
) -> Plan:
    """What `train` would take, here or on a machine with the assumed sizes. Downloads no weights.

    `assume_vram` may list several cards, as in "24GB,24GB"; a run uses the largest.
    """
    recipe, budget = _settings(preset, settings)
    cards = [] if assume_vram is None else [parse_size("assume_vram", size) for size in str(assume_vram).split(",")]
    ram = None if assume_ram is None else parse_size("assume_ram", assume_ram)
    machine = this_machine(budget, ram, max(cards, default=None))
    base, recipe = _base_and_recipe(model, recipe, data, eval_data)
    with tempfile.TemporaryDirectory() as folder:
        result = _prepare(base, recipe, budget, machine, data, eval_data, Path(folder), folders.runs())
    if machine.is_real and (speed := _measured_speed(base, recipe)):
        result["seconds"] = result["total_tokens"] / speed
    return result


def train(
    model: PathLike,
    data: PathLike,
    run: PathLike | None = None,
    *,
    eval_data: PathLike | None = None,
    preset: str | None = None,
    **settings: Any,
) -> str:
    """Start a run and return its folder. It goes on in the background, whatever becomes of the caller.

    Without `run`, the folder is made in the runs folder and named after the model and the data.
    """
    recipe, budget = _settings(preset, settings)
    path = folders.typed_path(run) if run else unused_path(os.fspath(model), os.fspath(data))
    with creating(path) as draft:
        base, recipe = _base_and_recipe(model, recipe, data, eval_data)
        result = _prepare(base, recipe, budget, this_machine(budget), data, eval_data, draft.data, path)
        if not result["fits"]:
            raise InputError(result["advice"])
        _require_exact_training(base)
        draft.write_budget(budget)
        draft.write_record(
            RunRecord(
                created=time.time(),
                base=base,
                recipe=recipe,
                data_name=folders.typed_path(data).name,
                data_hash=data_hash(draft.data),
                total_steps=result["total_steps"],
                versions=library_versions(),
            )
        )
        with closing(EventLog(draft.events)) as log:
            for warning in result["warnings"]:
                log.report("note", step=0, text=warning)
    supervisor.launch(RunFolder(path))
    return str(path)


def _settings(preset: str | None, given: dict[str, Any]) -> tuple[Recipe, Budget]:
    chosen = {name: value for name, value in given.items() if value is not None}
    return parse_both({**(preset_files.load(preset) if preset else {}), **chosen})


def _base_and_recipe(model: PathLike, recipe: Recipe, *data_files: PathLike | None) -> tuple[Base, Recipe]:
    """The base, and the recipe with what depends on the base settled."""
    for file in data_files:
        if file is not None:
            require_readable(folders.typed_path(file))
    base = find_base(os.fspath(model))
    context = context_length(base.config)
    if context and recipe.max_length and recipe.max_length > context:
        raise InputError(f"{base.name} reads at most {context} tokens at a time. Set max_length to that or less.")
    if (stored := stored_quantisation(base.config)) and recipe.quant not in ("none", stored):
        raise InputError(f"{base.name} is already quantised, and trains as it is. Leave quant out.")
    return base, recipe.model_copy(update={"max_length": recipe.max_length or min(_AUTO_MAX_LENGTH, context or 2**31)})


def _prepare_request(base: Base, recipe: Recipe, data: PathLike) -> jobs.Message:
    return {"model_folder": str(base.folder), "recipe": recipe.model_dump(), "data": str(folders.typed_path(data))}


def _prepare(
    base: Base,
    recipe: Recipe,
    budget: Budget,
    machine: Machine,
    data: PathLike,
    eval_data: PathLike | None,
    folder: Path,
    run_path: Path,
) -> Plan:
    """Tokenise the data into `folder`, and plan for rows of those lengths."""
    request = _prepare_request(base, recipe, data)
    request |= {"folder": str(folder), "eval_data": str(folders.typed_path(eval_data)) if eval_data else None}
    messages = list(jobs.messages(_PREPARE, request, title="Reading the data"))
    lengths, held_out = (RowFile(folder / name).lengths.tolist() for name in (TRAINING, HELD_OUT))
    result = forecast(base, recipe, budget, machine, lengths, max(lengths + held_out), run_path)
    result["warnings"] = [message["warning"] for message in messages if "warning" in message]
    of_tokenizer = next((message["gguf_obstacle"] for message in messages if "gguf_obstacle" in message), None)
    if obstacle := gguf_obstacle(base.config) or of_tokenizer:
        result["warnings"].append(obstacle)
    return result


def _require_exact_training(base: Base) -> None:
    """Run the self-check, unless this architecture has passed it with these libraries before."""
    request = {"folder": str(base.folder), "keys": list(base.tensors())}
    subject = json.dumps([base.config, request["keys"], library_versions()], sort_keys=True)
    passed = folders.cache() / "checked" / hashlib.sha256(subject.encode()).hexdigest()[:32]
    if not passed.exists():
        list(jobs.messages("lowmem_ui.worker.self_check", request, title="Checking the model's architecture"))
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _measured_speed(base: Base, recipe: Recipe) -> float | None:
    """Tokens a second in the latest run of the same weights."""
    for run in all_runs():
        with suppress(InputError):
            is_alike = (run.record.base, run.record.recipe.quant) == (base, recipe.quant)
            if is_alike and (speed := read_status(run)["tokens_per_second"]):
                return speed
    return None
