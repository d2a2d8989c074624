"""Squeezes a live run of a real model, and prints what it does: python -m scripts.measure_steering

First the budget falls from 10 GB to 1.5 GB and returns. Then another process takes 2 GB and gives it back. Needs
about 10 GB of free RAM.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from lowmem_ui import api, system
from lowmem_ui.runs.status import Status

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_HOG = "import sys; held = b'x' * 2 * 10**9; sys.stdin.read()"


def watch(run: str, title: str, has_moved: Callable[[int], bool]) -> Status:
    """Wait for the layers on disk to move and for a step to be taken there, and print a row."""
    started = time.monotonic()
    moved = next(status for status in api.follow(run) if has_moved(status["layers"]["disk"]))
    seconds = time.monotonic() - started
    status = next(status for status in api.follow(run) if status["step"] > moved["step"])
    resident = system.resident_bytes(status["worker_pid"]) / 1e9
    cells = [title, f"{seconds:.0f}", status["layers"]["disk"], f"{resident:.2f}", status["save_interval_seconds"]]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return status


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        data.write_text(json.dumps([{"text": "The tide turns at noon, and the ship must be ready."}]), "utf-8")
        run = api.train(MODEL, data, Path(folder, "run"), max_steps=1000, ram="10GB", vram=0)
        try:
            print("| Change | Seconds until moved | Layers on disk | Resident GB | Save interval, seconds |")
            first = watch(run, "Start at 10 GB", lambda on_disk: on_disk == 0)
            api.limit(run, ram="1.5GB")
            watch(run, "Budget 1.5 GB", lambda on_disk: on_disk > 0)
            api.limit(run, ram="10GB")
            watch(run, "Budget 10 GB", lambda on_disk: on_disk == 0)
            api.limit(run, keep_free=api.gauge()["ram"]["free_bytes"] - 700_000_000)
            watch(run, "Keep free all but 0.7 GB", lambda on_disk: on_disk == 0)
            with subprocess.Popen([sys.executable, "-c", _HOG], stdin=subprocess.PIPE):
                watch(run, "Another process takes 2 GB", lambda on_disk: on_disk > 0)
            last = watch(run, "It gives them back", lambda on_disk: on_disk == 0)
        finally:
            api.stop(run, force=True)
    print(*(f"Step {note['step']}: {note['text']}" for note in last["notes"]), sep="\n")
    return 0 if last["worker_pid"] == first["worker_pid"] else 1


if __name__ == "__main__":
    sys.exit(main())
