"""What a GGUF export keeps, by readers that are not ours: python -m scripts.benchmark_gguf gain|importance|step RUN

`gain` takes a run whose base is a GGUF file. Stock transformers reads the source and the default export, and
llama.cpp's server runs the source with and without the GGUF adapter. `importance` compares a run's Q4_K_M with
llama-quantize's plain one. Both score the run's held-out rows, and need llama.cpp's programs on PATH.
`step` takes a GGUF of SmolLM2-1.7B-Instruct in place of a run, and times a training step on it beside one in NF4.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from lowmem_ui import api
from lowmem_ui.data.tokens.rows import HELD_OUT, IGNORED, Row, RowFile
from lowmem_ui.runs.folder import RunFolder, find_run
from scripts.benchmark.__main__ import measure
from scripts.benchmark.cases import CASES, model_folder, rows_of


def stock_model(path: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@torch.no_grad()
def log_probabilities(model: Any, rows: list[Row]) -> torch.Tensor:
    """Return the model's prediction at each learned token."""
    places = [torch.tensor(row.labels[1:]).ne(IGNORED).nonzero()[:, 0] for row in rows]
    logits = (
        model(torch.tensor([row.input_ids]), logits_to_keep=at).logits[0] for row, at in zip(rows, places, strict=True)
    )
    return torch.cat([each.log_softmax(1) for each in logits])


def stock_loss(model: Any, rows: list[Row]) -> float:
    labels = torch.tensor([label for row in rows for label in row.labels[1:] if label != IGNORED])
    return torch.nn.functional.nll_loss(log_probabilities(model, rows), labels).item()


def loss_in_llama_cpp(path: Path, rows: list[Row], *flags: str) -> float:
    """The server scores no prompt, so it is made to write each learned token, and reports its unbiased probability."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def loss(prompt: Sequence[int], token: int) -> float:
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 1, "logit_bias": [[token, 1000]], "temperature": 0}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(request).encode()) as response:
            (written,) = json.load(response)["completion_probabilities"]
        assert written["id"] == token
        return -float(written["logprob"])

    command = ["llama-server", "-m", str(path), "--port", str(port), "-c", "2048", "-np", "1", "--no-warmup", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            places = ((row, at) for row in rows for at, label in enumerate(row.labels) if label != IGNORED)
            return statistics.fmean(loss(row.input_ids[:at], row.input_ids[at]) for row, at in places)
        finally:
            server.terminate()


def exported(run: RunFolder, folder: Path, **options: Any) -> Path:
    result = api.export(run.path, folder, check=False, **{"to": "gguf", **options})
    print(*result["notes"][1:], sep="\n", flush=True)
    return next(folder.glob("*.gguf"))


def gain(run: RunFolder, rows: list[Row], scratch: Path) -> None:
    source = run.record.base.weight_files[0]
    whole, adapter = exported(run, scratch / "whole"), exported(run, scratch / "adapter", to="gguf-adapter")
    before = stock_loss(model := stock_model(source), rows)
    tuned = stock_loss(peft.PeftModel.from_pretrained(model, run.adapter), rows)
    kept, size = (
        (before - stock_loss(stock_model(whole), rows)) / (before - tuned),
        whole.stat().st_size / source.stat().st_size,
    )
    print(
        f"Stock PEFT: {before:.3f} to {tuned:.3f}. The export keeps {kept:.1%} in {size:.2f} times the size.",
        flush=True,
    )
    without, with_it = loss_in_llama_cpp(source, rows), loss_in_llama_cpp(source, rows, "--lora", str(adapter))
    print(f"llama.cpp: {without:.3f} to {with_it:.3f}. The adapter keeps {(without - with_it) / (before - tuned):.1%}.")


def importance(run: RunFolder, rows: list[Row], scratch: Path, base: str | None) -> None:
    exact, ours = (exported(run, scratch / kind, gguf_type=kind, base=base) for kind in ("f16", "q4_k_m"))
    subprocess.run(
        ["llama-quantize", exact, theirs := scratch / "plain.gguf", "Q4_K_M"], check=True, capture_output=True
    )
    expected, *others = (log_probabilities(stock_model(path), rows) for path in (exact, ours, theirs))
    guided, plain = ((expected.exp() * (expected - each)).sum(1).mean().item() for each in others)
    print(f"KL over {len(expected)} tokens: ours {guided:.4f}, plain {plain:.4f}; {1 - guided / plain:.1%} less.")


def step(gguf: str, rounds: int) -> None:
    folders = {"streamed": gguf, "nf4": str(model_folder(CASES["nf4"], Path()))}
    request = {"side": "Ours", "rows": rows_of(CASES["nf4"], "")}
    results = [
        [measure({**request, "case": case, "folder": folder}, is_ours=True) for case, folder in folders.items()]
        for _ in range(rounds)
    ]
    for name, side in zip(("GGUF", "NF4"), zip(*results, strict=True), strict=True):
        print(f"{name}: {[round(each['speed'], 1) for each in side]} tokens/s in {side[-1]['bytes'] / 1e9:.2f} GB.")
    ratio = statistics.median(nf4["speed"] / ours["speed"] for ours, nf4 in results)
    print(f"A step on the GGUF takes {ratio:.2f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gain", "importance", "step"])
    parser.add_argument("run")
    parser.add_argument("--rounds", type=int, default=3, help="For step: how often each side is timed.")
    parser.add_argument("--base", help="For importance: the 16-bit model to merge into, if the run had another.")
    parser.add_argument("--rows-of", help="Another run on the same tokenizer, whose held-out rows are scored too.")
    options = parser.parse_args()
    if options.part == "step":
        step(options.run, options.rounds)
        return
    files = [RowFile(find_run(name).data / HELD_OUT) for name in filter(None, [options.run, options.rows_of])]
    rows = [row for file in files for row in file.stream(range(len(file)))]
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "gain":
            gain(find_run(options.run), rows, Path(scratch))
        else:
            importance(find_run(options.run), rows, Path(scratch), options.base)


if __name__ == "__main__":
    main()
