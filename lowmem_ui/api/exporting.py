"""Exporting what was trained, and taking the export where it will be used."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowmem_ui import folders
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports import background, pipeline
from lowmem_ui.exports import ollama as ollama_app
from lowmem_ui.exports.archive import zipped
from lowmem_ui.exports.background import ExportStatus
from lowmem_ui.exports.destinations import destination
from lowmem_ui.exports.draft import Draft
from lowmem_ui.exports.pipeline import Exported, ExportPlan, OnProgress
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.settings import Export, parse
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.status import read_brief_status
from lowmem_ui.runs.trained import Trained, find_trained

_NOT_SETTINGS = ("program", "base", "check", "overwrite", "push", "public", "token", "ollama")


def export_plan(source: PathLike, out: PathLike | None = None, **options: Any) -> ExportPlan:
    """Where `export` would write with the same options, how much, and on which device."""
    request = _Request(source, out, options)
    return pipeline.plan(request.trained, request.settings, request.draft)


def export(
    source: PathLike,
    out: PathLike | None = None,
    *,
    program: str | None = None,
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
    `program` picks the format and the folder for ollama, lm-studio, textgen, transformers, peft or hub.
    `push` names a Hub repository to upload to, and `ollama` a name to add a GGUF to Ollama under.
    """
    program = program and "-".join(program.lower().split())
    request = _Request(source, out, {**settings, "program": program, "base": base, "overwrite": overwrite})
    target = request.draft.target
    if program == "ollama" and ollama_app.is_installed():
        ollama = ollama or ollama_app.name_for(target.name)
    if program == "hub" and not push:
        raise InputError("Name the repository to upload to, such as your-name/my-model.")
    if public and not push:
        raise InputError("--public is for an upload. Name a repository to push to, or leave it out.")
    if ollama:
        if request.settings.to != "gguf":
            raise InputError("Ollama takes a GGUF. Export with --to gguf.")
        ollama_app.require_usable(ollama)
    if push:
        pipeline.plan(request.trained, request.settings, request.draft)  # A refusal must not leave a new repository.
        pipeline.push(None, push, token, public=public, on_progress=on_progress)
    result = pipeline.export(request.trained, request.settings, request.draft, check=check, on_progress=on_progress)
    result["notes"] += _advice(request.trained)
    usage = [request.hint] if program and not ollama and not push and not out else []
    if ollama:
        on_progress({"title": "Adding it to Ollama", "done": 0, "total": 0, "seconds_left": None})
        usage.append(f"It is in Ollama: ollama run {add_to_ollama(target, ollama)}")
    if push:
        try:
            url = pipeline.push(target, push, token, public=public, on_progress=on_progress)
        except (InputError, JobError) as error:
            raise JobError(f'{error}\nThe export is safe. To upload it: lowmem push "{target}" {push}') from None
        usage.append(f"It is on the Hub: {url}")
    return {**result, "usage": "\n".join(usage)}


def start_export(source: PathLike, out: PathLike | None = None, **options: Any) -> str:
    """`export` on a thread of this process. Returns its folder at once, by which `exports` lists it."""
    request = _Request(source, out, options)
    pipeline.plan(request.trained, request.settings, request.draft)
    background.start(request.draft, lambda on_progress: export(source, out, on_progress=on_progress, **options))
    return str(request.draft.target)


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


def _advice(trained: Trained) -> list[str]:
    with suppress(InputError):  # A run whose record is damaged can still be exported.
        status = read_brief_status(RunFolder(trained.run)) if trained.run else None
        if status and status["advice"] and status["adapter"] == str(trained.adapter):
            return [f"This is the run's latest adapter. {status['advice']} It is in {status['best_adapter']}"]
    return []


def _export_folder(folder: PathLike) -> Path:
    return Path(pipeline.read_export(folders.typed_path(folder))["folder"])


class _Request:
    def __init__(self, source: PathLike, out: PathLike | None, options: dict[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None and name not in _NOT_SETTINGS}
        place = destination(options.get("program"), parse(Export, given).to if "to" in given else None)
        if "gguf_type" in given and place.to != "gguf":
            raise InputError(
                f"--gguf-type is for a GGUF, and this export is {place.to}. Give --to gguf, or leave it out."
            )
        self.settings = parse(Export, {**given, "to": place.to})
        self.trained, self.hint = find_trained(source, options.get("base")), place.hint
        name = f"{self.trained.name}-{self.settings.gguf_type if place.to == 'gguf' else place.to}"
        target = folders.typed_path(out) if out else folders.unused(place.parent, name)
        self.draft = Draft(target, bool(options.get("overwrite")), out_of_sight=place.lists_everything and not out)
