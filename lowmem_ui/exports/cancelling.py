"""Decides between cancelling a background export and publishing it, which cannot be taken back.

Both sides take one lock, so a cancellation that is accepted is never followed by a publication.
"""

from pathlib import Path

import filelock

from lowmem_ui.errors import InputError
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.worker_process import Stopped


def cancel(run: RunFolder) -> None:
    with _lock(run):
        if is_too_late(run):
            raise InputError(
                "It is too late to cancel: the model is being handed over, and that cannot be stopped halfway. "
                "Once it is there, you can remove it on the Hub or with `ollama rm`."
            )
        run.stop_request.touch()


def begin_publishing(run: RunFolder) -> None:
    """Refuse any cancellation from now on, or raise `Stopped` if one has come first."""
    with _lock(run):
        if run.stop_request.exists():
            raise Stopped
        _marker(run).touch()


def is_too_late(run: RunFolder) -> bool:
    return _marker(run).exists()


def _marker(run: RunFolder) -> Path:
    return run.path / "publishing"


def _lock(run: RunFolder) -> filelock.BaseFileLock:
    return filelock.FileLock(run.path / "deciding.lock")
