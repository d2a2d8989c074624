"""The work that is compared."""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem_ui import api
from lowmem_ui.models.base import find_base
from lowmem_ui.settings.schema import Quant

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
EIGHT_B = "random weights in Llama-3-8B's shape"
Rows = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Case:
    model: str
    quant: Quant
    batch_size: int
    length: int | None  # Of rows of random tokens. None takes the chats of the data.
    num_steps: int
    peers: tuple[str, ...]
    # Our sides: each has budgets in GB, and perhaps changes to the layout that the planner picks.
    ours: dict[str, dict[str, Any]] = field(default_factory=lambda: {"Ours": {}})
    keeps_prefix: bool = True
    on_card: bool = False


CASES = {
    "shared": Case(SMALL, "none", 8, None, 7, ("PEFT", "TRL")),
    "unshared": Case(SMALL, "none", 8, None, 7, ("PEFT", "TRL"), keeps_prefix=False),
    "streamed": Case(LARGE, "none", 1, 512, 2, ("PEFT, checkpointing",), {"Ours": {"ram": 1.2, "home": "disk"}}),
    "nf4": Case(LARGE, "nf4", 1, 512, 2, ("PEFT, checkpointing",), {"Ours": {"ram": 1.2, "home": "disk"}}),
    "8b": Case(EIGHT_B, "nf4", 1, 128, 1, (), {"Ours": {"ram": 2}}),
    "card": Case(
        EIGHT_B,
        "nf4",
        8,
        512,
        4,
        ("PEFT, checkpointing",),
        {"Ours": {}, "Ours, recomputing": {"recomputes": True}, "Ours, layers in RAM": {"vram": 2, "home": "ram"}},
        on_card=True,
    ),
}


def model_folder(case: Case, scratch: Path) -> Path:
    if case.model != EIGHT_B:
        base = find_base(case.model)
        base.download(lambda done, total: None)
        return base.folder
    from transformers import LlamaConfig

    from scripts.random_model import write_random_model

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    write_random_model(scratch / "model", LlamaConfig(vocab_size=128256, num_hidden_layers=32, **sizes))
    return scratch / "model"


def rows_of(case: Case, data: str) -> Rows:
    count, generator = case.batch_size * case.num_steps, random.Random(0)
    if case.length:
        rows = [generator.choices(range(100, 49_000), k=case.length) for _ in range(count)]
        return [{"input_ids": ids, "labels": ids} for ids in rows]
    examples = list(api.examples(data, case.model))[:count]
    start = 0 if case.keeps_prefix else len(os.path.commonprefix([each["input_ids"] for each in examples]))  # noqa: RUF071
    return [{"input_ids": each["input_ids"][start:], "labels": each["labels"][start:]} for each in examples]
