"""Previewing, preparing and training on 10 MB and 100 MB of chats: python -m scripts.benchmark_data"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from lowmem_ui import api
from scripts.benchmark_export import measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(path: Path, num_bytes: int) -> None:
    words, generator = Path(api.sample_data()).read_text(encoding="utf-8").split(), random.Random(0)
    with path.open("wb") as file:
        while file.tell() < num_bytes:
            turns = [
                {"role": role, "content": " ".join(generator.choices(words, k=60))} for role in ("user", "assistant")
            ]
            turns[0]["content"] += " Ça va? 🙂"
            file.write(json.dumps({"messages": turns}, ensure_ascii=False).encode() + b"\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWMEM_HOME"] = scratch
        api.wait(api.train(MODEL, api.sample_data(), max_steps=1))  # Downloads the model and checks its architecture.
        lowmem = [sys.executable, "-m", "lowmem_ui"]
        for megabytes in (10, 100):
            data, run = Path(scratch, f"{megabytes}.jsonl"), Path(scratch, f"run-{megabytes}")
            write_chats(data, megabytes * 10**6)
            preview = measured(*lowmem, "data", data, "--model", MODEL)
            settings = ["--max-steps", 2, "--batch-size", 1, "--eval-fraction", 0, "--ram", "1GB"]
            prepared = measured(*lowmem, "train", "--model", MODEL, "--data", data, "--run", run, "--detach", *settings)
            print(
                f"{megabytes} MB: previewed in {preview[0]:.1f} s; prepared in {prepared[0]:.0f} s and "
                f"{prepared[1]:.2f} GB; the worker's peak is {api.wait(run)['peak_ram_bytes'] / 1e9:.3f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
