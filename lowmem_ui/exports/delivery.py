"""Hands a written export to Ollama, to the Hub, or to both."""

from dataclasses import dataclass
from pathlib import Path

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports import cancelling, ollama, pipeline
from lowmem_ui.exports.contents import read_record
from lowmem_ui.exports.pipeline import OnProgress
from lowmem_ui.exports.request import UploadRequest
from lowmem_ui.runs.folder import RunFolder


@dataclass(frozen=True)
class Delivery:
    to_ollama: bool = False
    ollama_name: str | None = None  # With None, a free name is derived from the folder's.
    overwrite: bool = False
    repo: str | None = None
    public: bool = False

    def make(self, folder: Path, token: str | None, on_progress: OnProgress, run: RunFolder | None = None) -> list[str]:
        """Deliver an export, and return a line for each place where it now is. It is safe to repeat.

        `run` is the background run, if any, through which the user can cancel.
        """
        places = []
        if self.to_ollama:
            if run:  # Ollama's server would finish the model even if its command were killed.
                cancelling.begin_publishing(run)
            on_progress({"title": "Adding it to Ollama", "done": 0, "total": 0, "seconds_left": None})
            name = ollama.add(folder, self.ollama_name, read_record(folder).get("source"), overwrite=self.overwrite)
            places.append(f"It is in Ollama: ollama run {name}")
        if self.repo:
            request = UploadRequest(
                folder=folder, repo=self.repo, token=token, public=self.public, run=run.path if run else None
            )
            try:
                places.append(f"It is on the Hub: {pipeline.push(request, on_progress)}")
            except (InputError, JobError) as error:
                text = f'{error}\nThe export is safe. To upload it: lowmem push "{folder}" {self.repo}'
                raise JobError(text, code="died" if error.code == "died" else "failed", setting="push") from None
        return places
