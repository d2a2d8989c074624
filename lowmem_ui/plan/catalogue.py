"""A short list of good models to start from, with enough of each one's shape to say offline whether it fits."""

from dataclasses import dataclass
from pathlib import Path

from lowmem_ui.hardware.libraries import can_quantise
from lowmem_ui.models.facts import read_facts
from lowmem_ui.models.headers import Span
from lowmem_ui.plan.estimate import Workload, runtime_footprint
from lowmem_ui.plan.forecast import Machine
from lowmem_ui.plan.split import layout_for, room_on_machine
from lowmem_ui.settings.schema import Budget, Quant

_TYPICAL_STEP = (256,) * 8


@dataclass(frozen=True)
class Entry:
    name: str
    note: str
    download_bytes: float
    num_layers: int
    hidden_size: int
    inner_size: int
    vocab_size: int
    heads: tuple[int, int, int]  # The number of query heads, the number of key heads, and the head size.


ENTRIES = [
    Entry("HuggingFaceTB/SmolLM2-135M-Instruct", "for a first try", 0.27e9, 30, 576, 1536, 49152, (9, 3, 64)),
    Entry("HuggingFaceTB/SmolLM2-360M-Instruct", "for a laptop", 0.72e9, 32, 960, 2560, 49152, (15, 5, 64)),
    Entry("Qwen/Qwen3-0.6B", "many languages", 1.5e9, 28, 1024, 3072, 151936, (16, 8, 128)),
    Entry("google/gemma-3-1b-it", "needs a token", 2.0e9, 26, 1152, 6912, 262144, (4, 1, 256)),
    Entry("Qwen/Qwen3-1.7B", "small and able", 4.1e9, 28, 2048, 6144, 151936, (16, 8, 128)),
    Entry("meta-llama/Llama-3.2-3B-Instruct", "needs a token", 6.4e9, 28, 3072, 8192, 128256, (24, 8, 128)),
    Entry("Qwen/Qwen3-4B-Instruct-2507", "a good choice for a card", 8.0e9, 36, 2560, 9728, 151936, (32, 8, 128)),
    Entry("Qwen/Qwen3-8B", "the ablest here", 16.4e9, 36, 4096, 12288, 151936, (32, 8, 128)),
]


def fit_in_words(entry: Entry, machine: Machine) -> str:
    """Say whether the model fits this machine, for a step of eight rows of 256 tokens.

    This is only a guide: the plan gives the answer for the user's own data.
    """
    room = room_on_machine(Budget(), machine.ram, machine.vram)
    manners: dict[Quant, str] = {"none": "", "nf4": " in 4 bits"} if can_quantise() else {"none": ""}
    for quant, manner in manners.items():
        workload = _workload(entry, quant, machine)
        layout = layout_for(workload, room, Budget())
        if layout and layout.split()[workload.device_home] == entry.num_layers:
            return f"fits{manner}" + ", slow on a CPU" * (machine.kind.is_cpu and entry.download_bytes >= 1.6e9)
    if layout is None:
        return "does not fit"
    return f"fits{manner}, with layers {'on disk' if layout.split()['disk'] else 'in RAM'}"


def _workload(entry: Entry, quant: Quant, machine: Machine) -> Workload:
    hidden, inner, (num_heads, num_key_heads, head_size) = entry.hidden_size, entry.inner_size, entry.heads
    widths = [num_heads * head_size] * 2 + [num_key_heads * head_size] * 2 + [inner] * 3
    shapes = [(width, hidden) for width in widths] + [(hidden,)] * 2
    tensors = {
        f"layers.{layer}.part{number}.weight": Span(Path(), 0, "BF16", shape)
        for layer in range(entry.num_layers)
        for number, shape in enumerate(shapes)
    }
    tensors["embedding.weight"] = Span(Path(), 0, "BF16", (entry.vocab_size, hidden))
    config = {"num_attention_heads": num_heads, "num_key_value_heads": num_key_heads, "head_dim": head_size}
    runtime = runtime_footprint(machine.kind, quantised=quant != "none")
    facts = read_facts(config, tensors, quant)
    return Workload(facts, 16, False, machine.compute, machine.kind, runtime, max(_TYPICAL_STEP), (_TYPICAL_STEP,))
