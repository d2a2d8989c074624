"""Exporting what was trained, and taking the export where it will be used."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowmem_ui import folders
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports import background, pipeline
from lowmem_ui.exports import ollama as ollama_app
from lowmem_ui.exports.archive import zipped
from lowmem_ui.exports.background import ExportStatus
from lowmem_ui.exports.pipeline import Exported, ExportPlan, OnProgress
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.settings import Export, parse
from lowmem_ui.runs.trained import Trained, find_trained


def export_plan(
    source: PathLike, out: PathLike | None = None, *, base: str | None = None, **settings: Any
) -> ExportPlan:
    """Where `export` would write, how much, and on which device."""
    return pipeline.plan(*_request(source, out, base, settings))


def export(
    source: PathLike,
    out: PathLike | None = None,
    *,
    base: str | None = None,
    check: bool = True,
    overwrite: bool = False,
    push: str | None = None,
    public: bool = False,
    token: str | None = None,
    ollama: str | None = None,
    on_progress: OnProgress = lambda phase: None,
    **settings: Any,
) -> Exported:
    """Write a run, a checkpoint or a PEFT adapter in a form that other programs load, and check the result.

    The folder appears whole or not at all. If the call is interrupted, the same call goes on from where it was.
    `push` names a Hub repository to upload to, and `ollama` a name to add a GGUF to Ollama under.
    """
    trained, parsed, target = _request(source, out, base, settings)
    if ollama:
        if parsed.to != "gguf":
            raise InputError("Ollama takes a GGUF. Export with --to gguf.")
        ollama_app.require_usable(ollama)
    if push:
        pipeline.push(None, push, token, public=public, on_progress=on_progress)
    result = pipeline.export(trained, parsed, target, check=check, overwrite=overwrite, on_progress=on_progress)
    if ollama:
        on_progress({"title": "Adding it to Ollama", "done": 0, "total": 0, "seconds_left": None})
        result["notes"].append(f"It is in Ollama: ollama run {add_to_ollama(target, ollama)}")
    if push:
        try:
            url = pipeline.push(target, push, token, public=public, on_progress=on_progress)
        except (InputError, JobError) as error:
            raise JobError(f'{error}\nThe export is safe. To upload it: lowmem push "{target}" {push}') from None
        result["notes"].append(f"It is on the Hub: {url}")
    return result


def start_export(source: PathLike, out: PathLike | None = None, **options: Any) -> str:
    """`export` on a thread of this process. Returns its folder at once, by which `exports` lists it."""
    settings = {name: value for name, value in options.items() if name in Export.model_fields}
    target = _request(source, out, options.get("base"), settings)[2]
    background.start(target, lambda on_progress: export(source, target, on_progress=on_progress, **options))
    return str(target)


def cancel_export(folder: PathLike) -> None:
    """End an export that `start_export` began, and delete what it has written."""
    background.cancel(folders.typed_path(folder))


def exports() -> list[ExportStatus]:
    """The exports that this process has started, and those in the exports folder. Newest first."""
    return background.statuses()


def push(
    folder: PathLike,
    repo: str,
    *,
    public: bool = False,
    token: str | None = None,
    on_progress: OnProgress = lambda phase: None,
) -> str:
    """Upload an export to the Hugging Face Hub, privately unless `public`. Returns its address."""
    return pipeline.push(_export_folder(folder), repo, token, public=public, on_progress=on_progress)


def add_to_ollama(folder: PathLike, name: str | None = None) -> str:
    """Add a GGUF export to the Ollama on this machine. Returns the name to run it by."""
    path = _export_folder(folder)
    name = name or ollama_app.name_for(path.name)
    ollama_app.add(path, name)
    return name


def archive(folder: PathLike) -> Iterator[bytes]:
    """An export as a zip file, a megabyte at a time."""
    return zipped(_export_folder(folder))


def _export_folder(folder: PathLike) -> Path:
    return Path(pipeline.read_export(folders.typed_path(folder))["folder"])


def _request(
    source: PathLike, out: PathLike | None, base: str | None, given: dict[str, Any]
) -> tuple[Trained, Export, Path]:
    settings = parse(Export, {name: value for name, value in given.items() if value is not None})
    trained = find_trained(source, base)
    kind = settings.gguf_type if settings.to == "gguf" else settings.to
    return (
        trained,
        settings,
        folders.typed_path(out) if out else folders.unused(folders.exports(), f"{trained.name}-{kind}"),
    )
