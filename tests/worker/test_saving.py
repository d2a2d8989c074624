"""Saves that fail, in every way and at every point."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lowmem_ui.runs import checkpoints
from lowmem_ui.worker.model.frozen import Matrix
from lowmem_ui.worker.train import checkpoint, requests, saver
from tests.support.faults import FileFaults, Killed
from tests.support.runs import adapter_bytes, at_step, copy_run, distance_of_b, notes_of, work


@pytest.fixture
def two_steps_in(new_run):
    """A run of four steps with two checkpoints, so that its next save also prunes."""
    run = new_run({"save_every": 1}, max_steps=4, batch_size=1)
    work(run, on_event=at_step(2, run.stop_request.touch))
    return run


@pytest.mark.slow
def test_a_kill_at_every_file_operation_leaves_a_run_that_resumes(two_steps_in, undisturbed, tmp_path, monkeypatch):
    expected = adapter_bytes(undisturbed(max_steps=4, batch_size=1))
    monkeypatch.setattr("lowmem_ui.worker.train.saver.Saver._start_writing", lambda *_: False)
    for n in itertools.count(1):
        # Without a fixed interval the last step is the only save, and the adapter follows it.
        run = copy_run(two_steps_in, tmp_path / str(n))
        with FileFaults([run.checkpoints, run.adapter], n, kill=True).active() as faults, contextlib.suppress(Killed):
            work(run)
        if not faults.was_met:
            break
        assert checkpoints.newest_whole(run.checkpoints)
        status = work(run)
        assert (adapter_bytes(run), len(status["losses"])) == (expected, 4), f"operation {n}"
        assert status["checkpoints"][-1].endswith("4")
    assert n > 30


@pytest.mark.parametrize("fault", ["once", "lasting", "kill"])
def test_no_pair_of_failed_file_operations_loses_the_good_checkpoints(fault, tmp_path):
    def save(folder, step, n):
        faults = FileFaults([folder], n, n if fault == "once" else 10**6, kill=fault == "kill")
        with faults.active(), contextlib.suppress(OSError, Killed):
            target = checkpoints.path_of(folder, step)
            checkpoints.commit(target, {"a": [bytes([step]) * 9], "b": [b"text"]})
            checkpoints.prune(folder, target)
        return faults.was_met

    def good_steps(folder):
        whole = [path for path in checkpoints.listed(folder) if checkpoints.is_whole(path)]
        assert all((path / "a").read_bytes() == bytes([checkpoints.step_of(path)]) * 9 for path in whole)
        return [checkpoints.step_of(path) for path in whole]

    for step in (1, 2):
        save(tmp_path / "start", step, 10**6)
    for first in itertools.count(1):
        after_first = shutil.copytree(tmp_path / "start", tmp_path / f"after-{first}")
        if not save(after_first, 3, first):
            break
        newest = good_steps(after_first)[-1]
        for second in itertools.count(1):
            folder = shutil.copytree(after_first, tmp_path / f"then-{first}-{second}")
            was_met = save(folder, newest + 1, second)
            assert len(good_steps(folder)) >= 2
            assert good_steps(folder)[-1] >= newest >= 2
            if not was_met:
                assert len(list(folder.iterdir())) == 2
                break
    assert first > 15


def test_a_failed_background_save_is_retried_at_once(new_run, undisturbed, monkeypatch):
    def start_and_wait(self, real=saver.Saver._start_writing):
        has_started = real(self)
        self._writing.exception()  # So that the failure is seen at the next step, however slow the disk.
        return has_started

    monkeypatch.setattr(saver.Saver, "_start_writing", start_and_wait)
    expected, run, saved = adapter_bytes(undisturbed()), new_run({"save_every": 2}), []
    with FileFaults([run.checkpoints], 6, 6).active():
        work(run, on_event=lambda kind, fields: kind == "saved" and saved.append(fields["step"]))
    assert saved == [3, 4, 6]
    assert adapter_bytes(run) == expected


def test_a_failed_snapshot_is_retried_tensor_by_tensor_with_the_same_bits(new_run, card, monkeypatch):
    """CUDA's attention is not repeatable to the bit, so the save is compared with its own run's tensors."""

    def no_room(self, real=checkpoint.State.snapshot):
        copies.append(real(self))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(checkpoint.State, "snapshot", no_room)
    run, copies = new_run({"save_every": 2}), []
    assert "tensor by tensor" in notes_of(work(run, card, at_step(3, run.stop_request.touch)))
    for name, expected in (("adapter_model", copies[0].weights), ("optimizer", copies[0].moments)):
        saved = load_file(run.checkpoints / "step-000002" / f"{name}.safetensors")
        assert saved and saved.keys() == expected.keys()
        assert all(torch.equal(saved[key], expected[key]) for key in saved)


@pytest.mark.parametrize("snapshot", [True, False])
def test_a_save_succeeds_on_a_card_full_to_the_last_byte(snapshot, new_run, undisturbed, simulated_card, monkeypatch):
    expected, run, card = undisturbed(), new_run({"save_every": 1}), simulated_card
    real_offer = saver.Saver.offer

    def offer_on_a_full_card(self, *readings, **_):
        capacity, card.capacity_bytes = card.capacity_bytes, card.live_bytes
        with monkeypatch.context() as patch:
            patch.setattr(Matrix, "blocks", lambda *_: pytest.fail("A save asked for a frozen weight."))
            patch.setattr(torch.nn.Module, "state_dict", lambda *_, **__: pytest.fail("A save asked for the model."))
            real_offer(self, *readings, snapshot=snapshot)
            assert self._finish_writing()
        assert self.saved_step == self.step
        card.capacity_bytes = capacity

    monkeypatch.setattr(saver.Saver, "offer", offer_on_a_full_card)
    status = work(run, card)
    assert (status["state"], len(status["notes"])) == ("finished", 1)
    assert distance_of_b(run, expected) < 1e-3


def test_on_a_full_disk_the_run_says_so_trains_on_and_holds_its_result(new_run, undisturbed, monkeypatch):
    expected, run = adapter_bytes(undisturbed()), new_run({"save_every": 1})
    work(run, on_event=at_step(2, run.stop_request.touch))
    monkeypatch.setattr(requests, "_HOLD_RETRY_SECONDS", 0)
    with contextlib.ExitStack() as full_disk:
        full_disk.enter_context(FileFaults([run.checkpoints, run.adapter], 3).active())

        def free_space_once_it_waits(kind, fields):
            if kind == "activity" and fields["state"] == "waiting":
                assert [path.name for path in checkpoints.listed(run.checkpoints)] == ["step-000001", "step-000002"]
                full_disk.close()

        status = work(run, on_event=free_space_once_it_waits)
    assert "is full" in notes_of(status)
    assert "Step 2 is saved and training goes on" in notes_of(status)
    assert "Saving works again" in notes_of(status)
    assert adapter_bytes(run) == expected
    assert not list(run.checkpoints.glob(".*"))


def test_a_stop_that_cannot_save_is_declined_unless_forced(new_run):
    run = new_run()

    def ask(kind, fields):
        if kind == "step" and fields["step"] in (2, 4):
            run.stop_request.touch()
        if kind == "step" and fields["step"] == 4:
            run.force_request.touch()

    with FileFaults([run.checkpoints], 1).active():
        status = work(run, on_event=ask)
    assert (status["state"], status["step"]) == ("stopped", 4)


def test_a_run_whose_drive_goes_away_trains_on_and_saves_when_it_is_back(new_run, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "_HOLD_RETRY_SECONDS", 0)
    expected, run = adapter_bytes(undisturbed()), new_run({"save_every": 1})

    def unplug_for_a_while(kind, fields):
        if kind == "step" and fields["step"] == 1:
            run.path.rename(tmp_path / "away")
        if kind == "activity" and fields["state"] == "waiting":
            assert not run.path.exists()
            (tmp_path / "away").rename(run.path)

    status = work(run, on_event=unplug_for_a_while)
    assert "Saving works again" in notes_of(status)
    assert (adapter_bytes(run), len(status["losses"])) == (expected, 6)


def test_a_save_outlasts_a_virus_scanner_and_folders_that_cannot_be_opened(tmp_path, monkeypatch):
    def twice_refused(real):
        refusals = [PermissionError("The file is in use by another process.")] * 2

        def call(*args, **kwargs):
            if refusals:
                raise refusals.pop()
            return real(*args, **kwargs)

        return call

    def no_folders(path, flags, *args, real=os.open, **kwargs):
        if Path(path).is_dir() and "dir_fd" not in kwargs:  # Where there is dir_fd, folders can be opened.
            raise PermissionError
        return real(path, flags, *args, **kwargs)

    target = checkpoints.path_of(tmp_path, 1)
    checkpoints.commit(target, {"a": [b"old"]})
    monkeypatch.setattr(os, "open", no_folders)
    monkeypatch.setattr(os, "replace", twice_refused(os.replace))
    monkeypatch.setattr(os, "unlink", twice_refused(os.unlink))
    checkpoints.commit(target, {"a": [b"new"]})
    assert checkpoints.is_whole(target)
    assert (target / "a").read_bytes() == b"new"


def test_checkpoints_that_are_out_of_reach_for_a_while_are_not_given_up(two_steps_in, monkeypatch):
    def unreachable(path, *arguments, real=Path.open, **options):
        if two_steps_in.checkpoints in path.parents:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", unreachable)
        status = work(two_steps_in)
    assert (status["state"], len(checkpoints.listed(two_steps_in.checkpoints))) == ("failed", 2)
    assert "cannot be read (Input/output error)" in status["activity"]
    steps = []
    work(two_steps_in, on_event=lambda kind, fields: kind == "step" and steps.append(fields["step"]))
    assert steps == [3, 4]
