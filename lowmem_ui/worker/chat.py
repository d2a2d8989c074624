"""The job that answers a prompt, with stock `generate` on the streamed model and within a budget."""

import os
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig, TextStreamer

from lowmem_ui import jobs
from lowmem_ui.data.tokenizer import end_tokens
from lowmem_ui.errors import InputError
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.plan.base import read_json
from lowmem_ui.plan.facts import context_length
from lowmem_ui.plan.forecast import work_of
from lowmem_ui.plan.readings import read_ram
from lowmem_ui.plan.settings import Budget, Compute, Recipe
from lowmem_ui.plan.split import layout_for, leanest, room_on_machine
from lowmem_ui.runs.trained import ADAPTER_CONFIG, Trained
from lowmem_ui.worker.device import DTYPES, Device, choose_device
from lowmem_ui.worker.model.streamed import StreamedModel


def answer(trained: Trained, prompt: str, max_tokens: int, device: Device, budget: Budget, send: jobs.Send) -> None:
    """Sends the likeliest answer piece by piece, so that the same prompt always gets the same answer."""
    base = trained.base
    tokenizer = tokenizer_of(trained)
    input_ids = _prompt_ids(tokenizer, prompt)
    max_tokens = min(max_tokens, (context_length(base.config) or 2**31) - len(input_ids))
    if max_tokens < 1:
        raise InputError(
            f"The prompt is {len(input_ids)} tokens, which leaves this model no room to answer. Shorten it."
        )
    base.download(lambda done, total: None)
    # fp16 is only safe for a model that has been seen to stay within its range.
    compute = "fp32" if device.best_compute == "fp16" != trained.compute else device.best_compute
    model = StreamedModel(base, trained.quant, device, DTYPES[compute])
    _arrange(model, trained, compute, len(input_ids) + max_tokens, budget)
    tuned = PeftModel.from_pretrained(model.module, str(trained.adapter), torch_device="cpu")

    class Streamer(TextStreamer):  # type: ignore[misc]
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            send({"text": text})

    model.expect_generation()
    inputs = torch.tensor([input_ids]).to(device.torch_device)
    tuned.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        generation_config=GenerationConfig(
            max_new_tokens=max_tokens,
            eos_token_id=end_tokens(tokenizer, trained.generation_settings()),
            pad_token_id=tokenizer.eos_token_id,
        ),
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )


def _prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """Through the template that was trained on. With none at all, the prompt is a text to continue."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    return list(tokenizer.encode(text, add_special_tokens=False))


def _arrange(model: StreamedModel, trained: Trained, compute: Compute, num_tokens: int, budget: Budget) -> None:
    """Plans as for training on one row this long, which holds more than a cache of keys and values does."""
    device, rank = model.device, read_json(trained.adapter / ADAPTER_CONFIG).get("r", 16)
    recipe = Recipe(quant=trained.quant, rank=rank)
    work = work_of(trained.base, recipe, [num_tokens], num_tokens, compute, device.home == "vram")
    room = room_on_machine(budget, read_ram([os.getpid()]), device.memory())
    model.arrange(layout_for(work, room, budget) or leanest(work, device.home))


def _job(request: jobs.Message, send: jobs.Send) -> None:
    budget = Budget.model_validate(request["budget"])
    trained = Trained.model_validate(request["trained"])
    answer(trained, request["prompt"], request["max_tokens"], choose_device(budget)[0], budget, send)


if __name__ == "__main__":
    jobs.serve(_job)
