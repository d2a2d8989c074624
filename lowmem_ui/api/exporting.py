"""Exporting a trained adapter, and delivering the export to Ollama or the Hub."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lowmem_ui import drives, folders
from lowmem_ui.errors import InputError, NeedsConsent
from lowmem_ui.exports import background, pipeline
from lowmem_ui.exports import ollama as ollama_app
from lowmem_ui.exports.archive import zipped
from lowmem_ui.exports.background import ExportStatus
from lowmem_ui.exports.delivery import Delivery
from lowmem_ui.exports.destinations import destination
from lowmem_ui.exports.pipeline import Exported, ExportPlan, OnProgress
from lowmem_ui.exports.request import UploadRequest
from lowmem_ui.exports.staging import ExportStaging
from lowmem_ui.folders import PathLike
from lowmem_ui.models.ollama.store import full_name
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.progress import Progress
from lowmem_ui.runs.status import read_brief_status
from lowmem_ui.runs.trained import Trained, find_trained
from lowmem_ui.settings.schema import DEFAULT_GGUF_TYPE, Export, parse

_NAME_A_REPO = "Name the repository to upload to, such as your-name/my-model."
_NOT_SETTINGS = ("program", "base", "check", "overwrite", "push", "public", "token", "ollama")


def export_plan(source: PathLike, out: PathLike | None = None, **options: Any) -> ExportPlan:
    """Return where `export` would write with the same options, how many bytes, and on which device."""
    prepared = PreparedExport(source, out, options)
    return pipeline.plan(prepared.trained, prepared.settings, prepared.staging)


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
    `overwrite` allows an earlier export in `out` to be replaced, and another model of that name in Ollama.
    """
    options = {"program": program, "base": base, "overwrite": overwrite, "push": push, "public": public}
    prepared = PreparedExport(source, out, {**settings, **options, "ollama": ollama, "check": check})
    return prepared.deliver(prepared.write(token, on_progress), token, on_progress)


def start_export(source: PathLike, out: PathLike | None = None, *, token: str | None = None, **options: Any) -> str:
    """Start `export` as a background run that outlives the caller, and return the export's folder at once."""
    prepared = PreparedExport(source, out, options)
    prepared.require_possible()
    stored = background.StoredExport(
        source=os.fspath(source), out=os.fspath(out) if out else None, options=options, staging=prepared.staging
    )
    background.start(stored, token)
    return str(prepared.staging.target)


def start_upload(folder: PathLike, repo: str, *, public: bool = False, token: str | None = None) -> None:
    """Start to upload an export that exists already, as a background run."""
    if not repo.strip():
        raise InputError(_NAME_A_REPO)
    _start_delivery(folder, Delivery(repo=repo, public=public), token)


def start_adding_to_ollama(folder: PathLike) -> None:
    """Start to add a GGUF export to Ollama under a free name, as a background run."""
    ollama_app.require_usable(None, None)
    _start_delivery(folder, Delivery(to_ollama=True), None)


def _start_delivery(folder: PathLike, delivery: Delivery, token: str | None) -> None:
    staging = ExportStaging(_export_folder(folder))
    background.start(
        background.StoredExport(source=None, out=None, options={}, staging=staging, delivery=delivery), token
    )


def cancel_export(folder: PathLike) -> None:
    """End a background export before it is published, or refuse if that has begun. A whole model is kept."""
    background.cancel(folders.typed_path(folder))


def exports() -> list[ExportStatus]:
    """Return every export that still exists, and those that failed or were cancelled recently."""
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
    return pipeline.push(
        UploadRequest(folder=_export_folder(folder), repo=repo, token=token, public=public), on_progress
    )


def archive(folder: PathLike) -> Iterator[bytes]:
    """Return an export as a zip file, a megabyte at a time."""
    return zipped(_export_folder(folder))


def _advice(trained: Trained) -> Iterator[str]:
    with suppress(InputError, OSError):  # A run whose record is damaged can still be exported.
        status = read_brief_status(RunFolder(trained.run)) if trained.run else None
        if status and status["adapter"] == str(trained.adapter):
            if (step := Progress.of(trained.adapter).step) < status["step"]:
                yield f"This is step {step:,}, the run's last save. The run had reached step {status['step']:,}."
            if status["advice"]:
                yield f"This is the run's latest adapter. {status['advice']} It is in {status['best_adapter']}"


def _export_folder(folder: PathLike) -> Path:
    return Path(pipeline.read_export(folders.typed_path(folder))["folder"])


class PreparedExport:
    """An export whose source, format and folder have been worked out from its options."""

    def __init__(self, source: PathLike, out: PathLike | None, options: dict[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None and name not in _NOT_SETTINGS}
        self._options, self._program = options, "-".join((options.get("program") or "").lower().split()) or None
        self._delivery = Delivery(
            to_ollama=bool(options.get("ollama")) or (self._program == "ollama" and ollama_app.is_installed()),
            ollama_name=options.get("ollama"),
            overwrite=bool(options.get("overwrite")),
            repo=options.get("push"),
            public=bool(options.get("public")),
        )
        place = destination(self._program, parse(Export, given).to if "to" in given else None)
        self.settings = parse(Export, {**given, "to": place.to})
        for name in ("gguf_type", "importance"):
            if getattr(self.settings, name) and place.to != "gguf":
                flag = f"--{name.replace('_', '-')}"
                raise InputError(
                    f"{flag} is for a GGUF, and this export is {place.to}. Give --to gguf, or leave it out."
                )
        self.trained, self.hint = find_trained(source, options.get("base")), place.hint
        if place.to == "gguf" and not self.settings.gguf_type and not self.trained.base.is_gguf:
            self.settings = self.settings.model_copy(update={"gguf_type": DEFAULT_GGUF_TYPE})
        self._has_own_folder = bool(out)
        name = f"{self.trained.name}-{self.settings.gguf_type or place.to}"
        target = folders.typed_path(out) if out else folders.unused(place.parent, name)
        self.staging = ExportStaging(
            target, bool(options.get("overwrite")), out_of_sight=place.lists_everything and not out
        )

    def write(self, token: str | None, on_progress: OnProgress) -> Exported:
        self.require_possible()
        misplaced = drives.warning_for_new(self.staging.target) if self._has_own_folder else None
        if repo := self._delivery.repo:
            pipeline.push(UploadRequest(folder=None, repo=repo, token=token, public=self._delivery.public), on_progress)
        check = self._options.get("check", True)
        result = pipeline.export(self.trained, self.settings, self.staging, check=check, on_progress=on_progress)
        result["notes"] += filter(None, [*_advice(self.trained), misplaced])
        return result

    def deliver(
        self, result: Exported, token: str | None, on_progress: OnProgress, run: RunFolder | None = None
    ) -> Exported:
        """Add the written export to Ollama and upload it, if either was asked for, and say how to use it."""
        places = self._delivery.make(self.staging.target, token, on_progress, run)
        hint = self.hint if self._program and not self._has_own_folder else ""
        return {**result, "usage": "\n".join(places) or hint}

    def require_possible(self) -> None:
        """Refuse an export that is known to fail, before any work is done or any repository is created."""
        options = self._options
        if self._program == "hub" and not options.get("push"):
            raise InputError(_NAME_A_REPO)
        if options.get("public") and not options.get("push"):
            raise InputError("--public is for an upload. Name a repository to push to, or leave it out.")
        if self._delivery.to_ollama and self.settings.to != "gguf":
            raise InputError("Ollama takes a GGUF. Export with --to gguf.")
        questions = []  # One consent covers both the folder and Ollama, so it is asked for both at once.
        for check in (self._require_ollama, partial(pipeline.plan, self.trained, self.settings, self.staging)):
            try:
                check()
            except NeedsConsent as question:
                if question.setting != "overwrite":
                    raise InputError(str(question), setting="base") from None
                questions.append(question)
        if questions:
            raise NeedsConsent(" ".join(each.reason for each in questions), questions[-1].remedy, "overwrite")

    def _require_ollama(self) -> None:
        if self._delivery.to_ollama:
            if (name := self._options.get("ollama")) and full_name(name) == self.trained.base.ollama_name:
                raise InputError(f"{name} is the model that was tuned, and the run needs it. Choose another name.")
            ollama_app.require_usable(
                self._options.get("ollama"), self.trained.identity, overwrite=self.staging.overwrite
            )
