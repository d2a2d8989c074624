"""Compares planned and measured peak RAM on real models: python -m scripts.measure_plan [CASE ...]

A case is MODEL:QUANT:ROWSxLENGTH:BUDGET, such as 1.7B:nf4:8x512:1.5GB. Each takes one step through the real
worker, on the CPU. The exit code is 1 if a plan was below the peak, or more than 15% above it.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from lowmem_ui import api

CASES = [
    "135M:none:8x128:auto",
    "135M:int8:1x2048:1.1GB",
    "135M:nf4:2x512:auto",
    "135M:none:4x256:0.7GB",
    "360M:none:1x1024:auto",
    "360M:nf4:1x2048:1.3GB",
    "360M:int8:4x128:0.9GB",
    "1.7B:none:1x128:auto",
    "1.7B:int8:1x256:auto",
    "1.7B:nf4:1x128:1.2GB",
    "1.7B:none:1x2048:2.5GB",
    "1.7B:none:8x512:1.5GB",
    "1.7B:nf4:8x512:1.5GB",
]
_WORDS = ["ship", "harbour", "wind", "rope", "tide", "gull", "anchor", "sail", "storm", "deck", "the", "and", "of"]


def measure(case: str, folder: Path) -> bool:
    size, quant, shape, ram = case.split(":")
    rows, length = map(int, shape.split("x"))
    model, data = f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder / "rows.jsonl"
    answers = (" ".join(random.Random(row).choices(_WORDS, k=length)) for row in range(rows))
    data.write_text("\n".join(json.dumps({"instruction": "Go on.", "output": text}) for text in answers), "utf-8")
    settings = {"quant": quant, "batch_size": rows, "max_length": length, "ram": ram, "vram": 0, "eval_fraction": 0}
    plan = api.plan(model, data, **settings)  # type: ignore[arg-type]
    status = api.wait(api.train(model, data, folder / "run", **settings))  # type: ignore[arg-type]
    ratio = plan["ram_bytes"] / status["peak_ram_bytes"]
    cells = [size, quant, f"{rows} x {length}", ram, status["layers"]["disk"]]
    cells += [f"{plan['ram_bytes'] / 1e9:.2f}", f"{status['peak_ram_bytes'] / 1e9:.2f}", f"{ratio:.2f}"]
    print("|", " | ".join(map(str, cells)), f"| {status['tokens_per_second']:.1f} |", flush=True)
    return status["state"] == "finished" and 1 <= ratio <= 1.15


def main() -> int:
    print("| Model | Quant | Rows | Budget | Layers on disk | Planned GB | Measured GB | Ratio | Tokens/s |")
    print("| --- " * 9 + "|")
    results = []
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(case, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
