"""Stores tiny runs and a preset in today's format, for all later tests: python -m scripts.store_runs"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from lowmem_ui import api
from lowmem_ui.models import downloads
from lowmem_ui.runs import backup
from lowmem_ui.runs.folder import OWNER, RunFolder
from lowmem_ui.runs.formats import FORMAT
from scripts.environment import ROOT
from tests.support import models, runs

TARGET = ROOT / "tests" / "stored" / f"format-{FORMAT}"
_SETTINGS = {"rank": 2, "eval_every": 2, "keep_every": 2, "system_prompt": "Be brief.", "samples": 1, "ram": "8GB"}


def _model() -> str:
    """As the Hub's cache holds one, so that no path is stored."""
    folder, revision = TARGET / "downloads" / "models--example--tiny", "0" * 40
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": True}
    models.save_model(folder / "snapshots" / revision, dtype=torch.bfloat16, **sizes)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_bytes(revision.encode())
    downloads.choose_folder(folder.parent)
    return "example/tiny"


def _stopped(folder: Path, model: str, rows: list[dict[str, str]], name: str) -> RunFolder:
    """Halfway. What it goes on to learn is stored under `name`."""
    folder.mkdir()
    (folder / "data.json").write_text(json.dumps(rows), encoding="utf-8")
    run = runs.prepare_run(folder, model, folder / "data.json", **_SETTINGS)
    run.write_record(run.record.model_copy(update={"data": ["data.json"]}))
    runs.work(run, on_event=runs.at_step(3, run.stop_request.touch))
    run.clear_requests()
    runs.work(finished := RunFolder(shutil.copytree(run.path, folder / "finished")))
    (TARGET / f"{name}-result.safetensors").write_bytes(runs.adapter_bytes(finished))
    return RunFolder(run.path)


def main() -> None:
    TARGET.mkdir()  # A format that is stored is never stored again.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWMEM_HOME"] = scratch
        model = _model()
        chats = [{"question": f"Say {n}.", "answer": "yes " * (n % 4 + 1)} for n in range(13)]
        run = _stopped(Path(scratch, "sft"), model, chats, "run")
        shutil.copytree(run.path, TARGET / "run", ignore=shutil.ignore_patterns("reserve.bin"))
        pairs = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "no"} for row in chats]
        run = _stopped(Path(scratch, "dpo"), model, pairs, "backup")
        backup.set_up(run, TARGET / "backup", 0)
        backup.keep_copying(run)
        (TARGET / "backup" / OWNER).write_text(json.dumps({"token": "0" * 32, "run": "/content/run"}), encoding="utf-8")
        shutil.copy(api.save_preset("preset", epochs=3, lr=5e-4, quant="nf4", modules="mlp", ram="6GB"), TARGET)


if __name__ == "__main__":
    main()
