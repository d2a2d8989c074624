"""Each job's speed while another program keeps one core busy: python -m scripts.benchmark_sharing [--rounds N]

The idle and the busy machine take turns. The exit code is 1 if any job keeps less than 45% of its idle speed.
Set OMP_WAIT_POLICY=ACTIVE to see what threads that spin would do.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from lowmem_ui import api, system
from lowmem_ui.api import chatting
from lowmem_ui.exports.pipeline import Phase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEAST_SHARE = 0.45


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            system.kill_process(other.pid)


def measure(folder: Path) -> dict[str, float]:
    """Tokens a second for training and chat, and for the rest how often it could be done in a minute."""
    settings = {"max_steps": 4, "batch_size": 4, "eval_fraction": 0, "samples": 0, "vram": 0}
    status = api.wait(api.train(MODEL, api.sample_data(), folder / "run", **settings))  # type: ignore[arg-type]
    (reply,) = deque(api.chat(folder / "run", "Tell me a long story about the sea.", max_tokens=48), maxlen=1)
    chatting.loaded.release()
    began: dict[str, float] = {}

    def note_beginning(phase: Phase) -> None:
        began.setdefault(phase["title"], time.monotonic())

    api.export(folder / "run", folder / "export", to="gguf", gguf_type="q4_k_m", on_progress=note_beginning)
    return {
        "Training, tokens/s": status["tokens_per_second"] or 0,
        "Chat, tokens/s": reply["tokens_per_second"] or 0,
        "Writing a q4_k_m, a minute": 60 / (began["The check is starting"] - began["Writing"]),
        "Checking it, a minute": 60 / (time.monotonic() - began["Checking"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOWMEM_HOME"] = home
        for is_busy in (False, True) * parser.parse_args().rounds:
            with tempfile.TemporaryDirectory() as folder, one_core_busy() if is_busy else contextlib.nullcontext():
                rounds[is_busy].append(measure(Path(folder)))
    print("| Job | Idle | One core busy | Share kept |")
    shares = []
    for job in rounds[False][0]:
        idle, busy = (statistics.median(each[job] for each in rounds[is_busy]) for is_busy in (False, True))
        shares.append(busy / idle)
        print(f"| {job} | {idle:.1f} | {busy:.1f} | {shares[-1]:.0%} |")
    return 0 if min(shares) >= _LEAST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
