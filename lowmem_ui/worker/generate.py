"""All text generation goes through here: stock `generate` on a streamed model, with the prompts in one batch."""

from typing import Any

import torch
from transformers import GenerationConfig

from lowmem_ui.worker.model.streamed import StreamedModel


def generate(
    model: StreamedModel,
    prompts: list[list[int]],
    end_tokens: list[int],
    *,
    max_tokens: int,
    temperature: float = 0,
    max_seconds: float | None = None,
    use_cache: bool = True,
    wrapper: Any = None,
    **options: Any,
) -> list[list[int]]:
    """Return the tokens of each answer, padded with the first end token. A temperature of 0 decodes greedily.

    `wrapper` is PEFT's model around `model`, if it must see the call. `options` go to its `generate`.
    """
    config = GenerationConfig(
        max_new_tokens=max_tokens,
        max_time=max_seconds,
        eos_token_id=end_tokens,
        pad_token_id=end_tokens[0],
        use_cache=use_cache,
        repetition_penalty=1.0,
        **({"do_sample": True, "temperature": temperature, "top_p": 0.95} if temperature else {"do_sample": False}),
    )
    length = max(map(len, prompts))
    inputs = torch.tensor([[-1] * (length - len(ids)) + ids for ids in prompts]).to(model.device.torch_device)
    model.expect_generation()
    output = (wrapper or model.module).generate(
        input_ids=inputs.clamp(min=0), attention_mask=(inputs >= 0).long(), generation_config=config, **options
    )
    answers: list[list[int]] = output[:, length:].tolist()
    return answers
