"""Work that tidies up after itself, while a scanner holds a file at the very moment at which it is to be deleted."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from lowmem_ui import folders
from lowmem_ui.worker import self_check
from tests.support.exports import export
from tests.support.runs import at_step, work
from tests.support.windows import held_for_a_moment, needs_windows

pytestmark = needs_windows


@pytest.fixture
def held(monkeypatch, tmp_path):
    """The first file that is deleted in each folder is held just then. Gives the names of those files."""
    names, unlink = {}, os.unlink
    (temporary := tmp_path / "Temp").mkdir()

    def unlink_held(path, **options):
        path = Path(path)
        if path.exists() and path.parent not in names and path.suffix not in (".lock", ".turnstile"):
            names[path.parent] = path.name
            holds.enter_context(held_for_a_moment(path))
        unlink(path, **options)

    with contextlib.ExitStack() as holds, monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(temporary))
        patch.setattr(os, "unlink", unlink_held)
        yield names.values()
    assert not any(temporary.glob("tmp*/*"))


def test_a_worker_answers_a_request_that_is_held(new_run, held):
    run = new_run({"vram": 0})
    status = work(run, on_event=at_step(2, run.keep_request.touch))
    assert run.keep_request.name in held
    assert status["state"] == "finished"
    assert str(run.milestones / "step-000002") in status["milestones"]


def test_a_checkpoint_is_exported_and_its_copy_is_removed(new_run, held, tmp_path):
    run = new_run({"vram": 0})
    work(run, on_event=at_step(3, run.stop_request.touch))
    assert any(export(run.path, tmp_path / "out", to="gguf").glob("*.gguf"))
    assert {"header", "adapter_config.json"} <= set(held)
    assert not any(folders.cache().glob("tmp*/*"))


def test_a_held_file_is_not_taken_for_a_fault_of_the_model(tiny_model, held, monkeypatch):
    """safetensors renames a file of its own as it saves, too quickly to be caught, so that refusal is a stand-in."""
    refusals = [SafetensorError("Error while serializing: I/O error: Sharing violation. (os error 32)")]
    model, save = tiny_model(), transformers.PreTrainedModel.save_pretrained

    def save_at_second_try(*arguments):
        if refusals:
            raise refusals.pop()
        save(*arguments)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save_at_second_try)
    assert self_check.check(model, list(load_file(model / "model.safetensors")))
    assert held and not refusals
