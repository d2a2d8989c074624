"""How much of a short training's gain each export keeps: python -m scripts.measure_rounding --data alpaca.json

The data is a JSON list of Alpaca rows. The first 1,000 are trained on, and the answers of the next 48 are scored by
stock transformers in fp32. The type `nearest` is PEFT's own merge, rounded to the nearest bf16.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from lowmem_ui import api
from tests.support import exports, stock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NUM_TRAINED, _NUM_SCORED = 1000, 48


def trained_run(rows: list[dict[str, str]], steps: int, quant: str, folder: Path) -> Path:
    run, data = folder / f"{quant}-{steps}", folder / "data.json"
    if not run.exists():
        data.write_text(json.dumps(rows), encoding="utf-8")
        api.wait(api.train(MODEL, data, run, max_steps=steps, lr=2e-4, quant=quant, eval_fraction=0, samples=0))
    return run


@torch.no_grad()
def answer_loss(model: Any, rows: list[dict[str, str]]) -> float:
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(MODEL), 0.0, 0
    for row in rows:
        question = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False))
        answer = tokenizer.encode(row["output"] + tokenizer.eos_token)
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    return total / count


def exported(run: Path, kind: str, quant: str, out: Path) -> Any:
    """The written weights, in fp32. Activations are never quantised, so only the weights' rounding shows."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if kind == "nearest":
        model = stock.load_tuned(MODEL, run / "adapter", quant).merge_and_unload()
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        return model
    if kind == "merged":
        return load(exports.export(run, out), dtype=torch.float32)
    if kind in ("nf4", "int8"):
        return load(exports.export(run, out, to=kind), dtype=torch.float32, device_map="cpu").dequantize().float()
    (path,) = exports.export(run, out, to="gguf", gguf_type=kind).glob("*.gguf")
    return load(out, gguf_file=path.name, dtype=torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, nargs="+", default=[5, 20])
    parser.add_argument("--quant", choices=["none", "nf4", "int8"], default="none", help="of the base in training")
    parser.add_argument("--types", nargs="+", default=["nearest", "merged"], help="also nf4, int8 or a GGUF's type")
    parser.add_argument("--runs", type=Path, help="a folder that keeps the runs for another time")
    options = parser.parse_args()
    rows = json.loads(options.data.read_bytes())
    trained, scored = rows[:_NUM_TRAINED], rows[_NUM_TRAINED : _NUM_TRAINED + _NUM_SCORED]
    base = answer_loss(stock.load_base(MODEL, options.quant), scored)
    with tempfile.TemporaryDirectory() as scratch:
        (runs := options.runs or Path(scratch)).mkdir(exist_ok=True)
        for steps in options.steps:
            run = trained_run(trained, steps, options.quant, runs)
            tuned = answer_loss(stock.load_tuned(MODEL, run / "adapter", options.quant), scored)
            print(f"{steps} steps: base {base:.4f}, base + adapter {tuned:.4f}", flush=True)
            for kind in options.types:
                loss = answer_loss(exported(run, kind, options.quant, Path(scratch, f"{kind}-{steps}-out")), scored)
                print(f"  {kind}: {loss:.4f}, {(base - loss) / (base - tuned):.1%} of the gain", flush=True)


if __name__ == "__main__":
    main()
