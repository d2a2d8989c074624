"""The real command on Windows, for a user with an awkward name, while a scanner holds each file that is written."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import gguf
import psutil
import pytest

from lowmem_ui import api, system
from lowmem_ui.runs import backup
from lowmem_ui.runs.folder import RunFolder
from tests.support.commands import ROOT, flags, json_of, lowmem, wait_until
from tests.support.models import save_model
from tests.support.programs import free_port
from tests.support.runs import SETTINGS, adapter_bytes, notes_of, prepare_run, work, write_data
from tests.support.windows import needs_windows

pytestmark = [needs_windows, pytest.mark.usefixtures("scanner")]

SUPERVISOR = "lowmem_ui.runs.supervisor"
# A CPU repeats its results to the bit, and a long run leaves time to get at it.
LONG = {**SETTINGS, "max_steps": 120, "eval_every": 1000, "samples": 0, "compute": "fp32", "vram": 0, "save_every": 6}


@pytest.fixture(scope="module")
def model(profile, tiny_model):
    """Made elsewhere, since the safetensors library cannot itself save where a scanner is."""
    return shutil.copytree(tiny_model(vocabulary="qwen"), profile / "Mes modèles" / "petit")


@pytest.fixture(scope="module")
def undisturbed_run(model, tmp_path_factory):
    """Trained where no scanner looks."""
    run = prepare_run(tmp_path_factory.mktemp("undisturbed"), model, **LONG)
    assert work(run)["state"] == "finished"
    return run


@pytest.fixture(scope="module")
def interrupted(model, profile):
    """A run whose worker was killed, and later all of it; and its backup drive, as it was then."""
    drive, data = profile / "Clé USB", write_data(profile / "données.json")
    options = flags({**LONG, "backup": drive, "backup_minutes": 0})
    run = RunFolder(Path(lowmem("train", "--model", model, "--data", data, *options, "--detach").stdout.strip()))

    first = wait_until(run.path, lambda status: status["checkpoints"] and status["step"] >= 8)
    system.kill_process(first["worker_pid"])
    second = wait_until(
        run.path, lambda now: now["worker_pid"] not in (None, first["worker_pid"]) and now["step"] > first["step"] + 6
    )
    # In a virtual environment a launcher stands between the two, and another above the supervisor.
    supervisor = next(each for each in psutil.Process(second["worker_pid"]).parents() if SUPERVISOR in each.cmdline())
    supervisor.kill()
    supervisor.wait()
    step = api.status(run.path)["step"]
    wait_until(run.path, lambda now: now["is_live"] and now["step"] > step + 6)  # The worker goes on alone.
    system.kill_process(second["worker_pid"])
    wait_until(run.path, lambda status: not status["is_live"] and not backup.is_copying(run))
    return run, shutil.copytree(drive, profile / "Clé USB, débranchée"), json_of("status", run.path.name)


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def was_scanned(scanner, folder):
    return any(path.is_relative_to(folder) for path in list(scanner.scanned))


def test_doctor_loads_torch_and_finds_no_fault(profile):
    result = json_of("doctor")
    assert [problem for problem in result["problems"] if "nearly full" not in problem] == []
    assert result["facts"]["System"].startswith("Windows")
    assert result["facts"]["Training device"]


def test_a_run_that_is_killed_and_resumed_ends_as_the_undisturbed_one(interrupted, undisturbed_run, profile, scanner):
    run, _, status = interrupted
    assert run.path.parent == profile / "lowmem" / "runs"
    assert (status["state"], status["step"] < LONG["max_steps"]) == ("interrupted", True)
    assert "The worker was killed. Restarting from the newest checkpoint" in notes_of(status)

    lowmem("resume", run.path.name)
    status = api.status(run.path)
    assert status["state"] == "finished"
    assert adapter_bytes(run) == adapter_bytes(undisturbed_run)
    assert was_scanned(scanner, run.checkpoints)
    assert "failed" not in notes_of(status)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-000114", "step-000120"]


def test_a_run_restored_from_its_backup_ends_as_the_undisturbed_one(interrupted, undisturbed_run, profile, scanner):
    _, drive, status = interrupted
    assert status["backup"]["problem"] is None
    assert status["checkpoints"][-1].endswith(f"{status['backup']['step']:06d}")
    assert was_scanned(scanner, Path(status["backup"]["folder"]))

    restored = RunFolder(profile / "Nouvel ordinateur")
    lowmem("restore", drive, "--run", restored.path, "--vram", 0)
    assert adapter_bytes(restored) == adapter_bytes(undisturbed_run)
    wait_for(lambda: not backup.is_copying(restored))
    assert adapter_bytes(RunFolder(drive)) == adapter_bytes(undisturbed_run)


def test_a_live_run_follows_its_budget_to_disk_and_back(profile, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 10}  # 150 MB, enough to matter.
    model = save_model(tmp_path / "modèle", **sizes)
    data = write_data(tmp_path / "data.json", 5000)  # Slow enough to read for the scanner to find the scratch files.
    run = prepare_run(profile / "Sans fin", model, data, max_steps=10**5, batch_size=1, eval_fraction=0, vram=0)

    def after_steps(condition):
        step = wait_until(run.path, lambda status: status["state"] == "running" and condition(status["layers"]))["step"]
        return wait_until(run.path, lambda status: status["step"] > step + 1)

    lowmem("resume", run.path, "--detach")
    first = after_steps(lambda layers: layers["ram"] == 10)
    lowmem("limit", run.path, "--ram", "1MB")
    advice = wait_until(run.path, lambda status: status["state"] == "waiting")["activity"]
    lowmem("limit", run.path, "--ram", re.search(r"--ram ([\d.]+[MG]B)", advice)[1])
    after_steps(lambda layers: layers["disk"])
    lowmem("limit", run.path, "--ram", "auto")
    assert after_steps(lambda layers: layers["ram"] == 10)["worker_pid"] == first["worker_pid"]

    lowmem("stop", run.path)
    status = api.status(run.path)
    assert status["state"] == "stopped"
    assert status["checkpoints"][-1].endswith(f"{status['step']:06d}")


def test_a_gguf_is_written_and_is_the_model_that_was_trained(undisturbed_run, profile, scanner):
    result = json_of("export", undisturbed_run.path, "--to", "gguf", "--gguf-type", "f16")
    folder = Path(result["folder"])
    assert result["check"]["verdict"] == "same", result["check"]
    assert list((profile / "lowmem" / "exports").iterdir()) == [folder]  # No draft is left beside it.
    assert was_scanned(scanner, folder.parent)
    (path,) = folder.glob("*.gguf")
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == "llama"


def test_the_page_answers(profile):
    command = [sys.executable, "-m", "lowmem_ui", "ui", "--no-browser", "--port", str(free_port())]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            page = opener.open(url, timeout=300).read().decode()
            assert "lowmem_ui" in page
            script = opener.open(url + re.search(r'src="\./(assets/[^"]+\.js)"', page)[1], timeout=300)
            assert "javascript" in script.headers["Content-Type"]  # On Windows this comes from the registry.
            config = json.load(opener.open(f"{url}config", timeout=300))
            assert "Start" in [component["props"].get("value") for component in config["components"]]
        finally:
            system.kill_process(server.pid)
