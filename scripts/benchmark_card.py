"""Speed and VRAM on a CUDA card, beside PEFT's QLoRA: python -m scripts.benchmark_card [--layers N]

The model has Llama-3-8B's shape and random weights, so nothing is downloaded. It takes 20 GB of temporary disk space
at the full 32 layers. Every side takes the same steps, of 8 x 512 tokens, in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowmem_ui import system

ROWS, LENGTH, VOCAB_SIZE, STEPS = 8, 512, 128256, 4
# Each side's VRAM and RAM budgets, in GB.
OURS = {"24 GB": (24, 64), "8 GB": (8, 64), "4 GB": (4, 64), "2 GB": (2, 64), "2 GB, and 4 GB of RAM": (2, 4)}


def make_model(folder: Path, num_layers: int) -> None:
    from transformers import LlamaConfig

    from scripts.random_model import write_random_model

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    write_random_model(folder, LlamaConfig(vocab_size=VOCAB_SIZE, num_hidden_layers=num_layers, **sizes))


def our_step(folder: Path, rows: list[list[int]], side: str, facts: dict[str, Any]) -> Callable[[int], float]:
    import dataclasses

    import torch

    from lowmem_ui.data.tokens import Row
    from lowmem_ui.plan.base import find_base
    from lowmem_ui.plan.estimate import Footprint, peak
    from lowmem_ui.plan.forecast import work_of
    from lowmem_ui.plan.settings import Recipe
    from lowmem_ui.plan.split import choose
    from lowmem_ui.worker.device import Card
    from lowmem_ui.worker.model.adapter import Adapter
    from lowmem_ui.worker.model.streamed import StreamedModel
    from lowmem_ui.worker.train import optimizer
    from lowmem_ui.worker.train.step import Stepper

    card, base, recipe = Card(), find_base(str(folder)), Recipe(quant="nf4")
    work = work_of(base, recipe, [LENGTH] * ROWS, LENGTH, "bf16", on_card=True)
    work = dataclasses.replace(work, runtime=card.runtime_footprint(work.runtime))
    vram, ram = (size * 10**9 for size in OURS[side])
    layout = choose(work, Footprint(ram, vram))
    assert layout, "Nothing fits this budget."
    card.cap(vram)
    model = StreamedModel(base, "nf4", card, torch.bfloat16)
    adapter = Adapter(model, recipe, base.name, card.place(layout.adapter_home))
    stepper = Stepper(model, adapter, layout, None)
    facts |= {"layers": layout.split(), "planned": dataclasses.asdict(peak(work, layout))}
    print(dataclasses.replace(layout, homes=()), work.runtime, file=sys.stderr)

    def step(number: int) -> float:
        loss = stepper.gradients([Row(ids, ids) for ids in rows])
        optimizer.update(adapter, number, 2e-4, optimizer.gradient_norm(adapter), 1)
        return loss

    return step


def peft_step(folder: Path, rows: list[list[int]]) -> Callable[[int], float]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=options, device_map={"": 0})
    model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    adamw, ids = torch.optim.AdamW(weights, 2e-4, weight_decay=0, fused=True), torch.tensor(rows).cuda()

    def step(number: int) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()
        adamw.zero_grad()
        return float(loss.item())

    return step


def measure(folder: Path, side: str) -> dict[str, Any]:
    import torch

    from lowmem_ui.plan.readings import roomiest, visible_cards

    free_before = roomiest(visible_cards()).memory.free_bytes
    rows = torch.randint(VOCAB_SIZE, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    facts: dict[str, Any] = {}
    step = our_step(folder, rows, side, facts) if side in OURS else peft_step(folder, rows)
    losses, seconds = [], []
    for number in range(1, STEPS + 1):
        started = time.perf_counter()
        losses.append(step(number))
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    context = free_before - visible_cards()[0].memory.free_bytes - torch.cuda.memory_reserved()
    facts |= {"vram": context + torch.cuda.max_memory_reserved(), "ram": system.peak_resident_bytes()}
    print(f"context {context}, allocated {torch.cuda.max_memory_allocated()}", file=sys.stderr)
    return facts | {"speed": ROWS * LENGTH / statistics.median(seconds[1:]), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        folder, side = Path(arguments.child[0]), arguments.child[1]
        if side:
            print(json.dumps(measure(folder, side)))
        else:
            make_model(folder, arguments.layers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWMEM_HOME"] = scratch
        command = [
            *system.python_command("scripts.benchmark_card"),
            f"--layers={arguments.layers}",
            "--child",
            f"{scratch}/model",
        ]
        subprocess.run([*command, ""], env=system.child_environment(), check=True, stdout=subprocess.DEVNULL)
        print("| Side | Layers | Tokens/s | Against PEFT | VRAM GB (planned) | RAM GB (planned) | First, last loss |")
        baseline = None
        for side in ["PEFT QLoRA", *OURS]:
            child = subprocess.run([*command, side], env=system.child_environment(), stdout=subprocess.PIPE)
            if child.returncode:
                print(f"| {side} | failed |", flush=True)
                continue
            result = json.loads(child.stdout.splitlines()[-1])
            baseline = baseline or (result["speed"] if side not in OURS else None)
            print(_table_row(side, result, baseline), flush=True)


def _table_row(side: str, result: dict[str, Any], baseline: float | None) -> str:
    cells = [side, ", ".join(map(str, result.get("layers", {}).values())), f"{result['speed']:,.0f}"]
    cells.append(f"{result['speed'] / baseline:.2f}" if baseline else "")
    for pool in ("vram", "ram"):
        planned = f" ({result['planned'][f'{pool}_bytes'] / 1e9:.2f})" if "planned" in result else ""
        cells.append(f"{result[pool] / 1e9:.2f}{planned}")
    return f"| {' | '.join(cells)} | {result['losses'][0]:.3f}, {result['losses'][-1]:.3f} |"


if __name__ == "__main__":
    main()
