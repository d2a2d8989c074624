"""The shipped notebook, in a real Jupyter kernel."""

import os
import re
import shutil
import threading
from pathlib import Path

import psutil
import pytest

from lowmem_ui import api
from lowmem_ui.plan.base import Base
from lowmem_ui.runs.folder import RunFolder
from tests.support.commands import ROOT
from tests.support.runs import SETTINGS, adapter_bytes, write_data

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
from_cell = pytest.importorskip("lowmem_ui.notebook")


def filled_in(**fields):
    notebook = nbformat.read(ROOT / "lowmem_ui.ipynb", as_version=4)
    for name, value in fields.items():
        form, count = re.subn(
            rf'(?m)^{name} = ".*?"(?=  # @param)', f"{name} = {str(value)!r}", notebook.cells[1].source
        )
        notebook.cells[1].source = form
        assert count == 1
    return notebook


def shown(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return "\n".join(output.get("data", {}).get("text/html", "") + output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_run_all_goes_on_after_an_interrupt_and_after_the_loss_of_the_machine(tiny_model, tmp_path, monkeypatch):
    home, drive = tmp_path / "machine", tmp_path / "drive" / "mine"
    monkeypatch.setenv("LOWMEM_HOME", str(home))
    data = write_data(tmp_path / "data.json", 400)
    fields = {"MODEL": tiny_model(), "DATA": data, "BACKUP": drive, "EXPORT": "merged"}
    undisturbed = api.train(tiny_model(), data, tmp_path / "undisturbed", preset="talk-like-someone")
    api.wait(undisturbed)

    client, run = nbclient.NotebookClient(filled_in(**fields)), home / "runs" / "mine"

    def interrupt_once_backed_up():
        while not (run / "run.json").exists():
            threading.Event().wait(0.05)
        api.limit(run, save_every=5)
        while not api.status(run)["backup"]["step"]:
            threading.Event().wait(0.05)
        api.limit(run, ram="100MB")  # Holds it in mid-run.
        psutil.Process(client.km.provisioner.pid).send_signal(2)

    threading.Thread(target=interrupt_once_backed_up, daemon=True).start()
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="KeyboardInterrupt"):
        client.execute()
    assert "The run goes on" in shown(client.nb)
    assert api.status(run)["is_live"]

    worker = api.status(run)["worker_pid"]
    ours = [each for each in psutil.process_iter(["cmdline"]) if os.fspath(run) in (each.info["cmdline"] or [])]
    for process in [*ours, psutil.Process(worker)]:
        process.kill()
    psutil.wait_procs(ours, timeout=5)
    shutil.rmtree(home)
    data.unlink()
    half_written = shutil.copytree(next((drive / "checkpoints").iterdir()), drive / "checkpoints" / "step-000180")
    (half_written / "optimizer.safetensors").write_bytes(b"half")

    html = shown(nbclient.NotebookClient(filled_in(**fields)).execute())
    assert (
        adapter_bytes(RunFolder(run)) == adapter_bytes(RunFolder(drive)) == adapter_bytes(RunFolder(Path(undisturbed)))
    )
    for words in ("free of", "<polyline", "Finished", "Backup in", "Tuned", "the model that was trained"):
        assert words in html
    assert (tmp_path / "drive" / "mine-merged" / "model.safetensors").exists()
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="holds a run with another quant"):
        nbclient.NotebookClient(filled_in(**fields, QUANT="nf4")).execute()


@pytest.mark.slow
def test_one_cell_shows_the_page_inline_returns_and_can_be_run_again():
    cell = "import lowmem_ui; lowmem_ui.launch()"
    last = "from lowmem_ui import notebook; print([page.share for page in notebook._pages])"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in (cell, cell, last)])
    html = shown(nbclient.NotebookClient(notebook, timeout=120).execute())
    assert len(re.findall(r'<iframe src="http://127\.0\.0\.1:\d+', html)) == 2
    assert html.strip().endswith("[False]")


@pytest.mark.parametrize(
    ("model", "change", "refusal"),
    [
        ("https://huggingface.co/someone/tiny/tree/main", {}, None),
        (" someone/tiny/", {"ram": "5GB"}, None),
        ("someone/else", {}, "model"),
        ("someone/tiny", {"rank": None}, "rank"),  # As when a goal that set it gives way to one that does not.
        ("someone/tiny", {"warmup": None}, "warmup"),
        ("someone/tiny", {"eval_data": "more.json"}, "eval_data"),
        ("someone/tiny", {"start_from": "earlier"}, "start_from"),
    ],
)
def test_a_cell_goes_on_with_its_run_only_if_that_is_the_same(model, change, refusal, new_run, tmp_path, monkeypatch):
    run = new_run()
    run.write_record(run.record.model_copy(update={"base": Base("someone/tiny", "c" * 40)}))
    monkeypatch.setattr("lowmem_ui.folders.runs", lambda: tmp_path)
    monkeypatch.setattr(api, "resume", lambda path, **budget: "resumed")
    options = {**SETTINGS, "compute": "fp32", "samples": 0, **change}
    if refusal:
        with pytest.raises(api.InputError, match=f"with another {refusal}\\."):
            from_cell.train(model, "data.json", run.path.name, **options)
    else:
        assert from_cell.train(model, "data.json", run.path.name, **options) == "resumed"
