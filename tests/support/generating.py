"""The generator on its own, and stock `generate` to judge it by."""

import random

import torch
import transformers

from lowmem_ui.models.base import find_base
from lowmem_ui.plan.layout import BatchLimits
from lowmem_ui.runs.trained import find_trained
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.generate.loading import LoadedModel
from lowmem_ui.worker.generate.rows import Row, Sampling
from tests.support.engine import layout_on

NUM_NEW = 6
ROOMY = BatchLimits(rows=16, cached_tokens=2000, pass_tokens=500)
TIGHT = BatchLimits(rows=3, cached_tokens=48, pass_tokens=9)


def random_prompts(vocab_size, lengths=(21, 3, 14, 14), shared=2):
    """They begin alike, and the longer ones outgrow the sliding windows of the tiny models."""
    generator = random.Random(0)
    return [[5] * shared + generator.choices(range(3, vocab_size), k=length - shared) for length in lengths]


def load(base, adapters, device=None, *, limits=ROOMY, home="disk", compute="fp32", quant="none"):
    device, trained = device or Device(), {name: find_trained(path) for name, path in adapters.items()}
    loaded = LoadedModel(find_base(str(base)), quant, trained, device, compute, lambda done, total: None)
    num_layers = loaded.workload(1, 1, 1, 1).facts.num_layers
    loaded.arrange(layout_on(device, homes=(home,) * num_layers, batch=limits))
    return loaded


def answers(loaded, asked, end_tokens=(), max_tokens=NUM_NEW):
    """Answer pairs of a prompt and an adapter's name."""
    rows = [Row(prompt, max_tokens, adapter, reusable=2) for prompt, adapter in asked]
    loaded.generator.start(rows, Sampling(end_tokens))
    loaded.generator.finish()
    return [row.answer for row in rows]


def stock_answer(model, prompt, end_tokens=(), max_tokens=NUM_NEW, **options):
    options |= {"max_new_tokens": max_tokens, "eos_token_id": list(end_tokens), "pad_token_id": 0}
    inputs, config = torch.tensor([prompt]), transformers.GenerationConfig(do_sample=False, **options)
    output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), generation_config=config)
    return [token for token in output[0, len(prompt) :].tolist() if token not in end_tokens]
