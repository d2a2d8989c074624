"""The chat job: it keeps a streamed model loaded, and answers with stock `generate` within a memory budget."""

import contextlib
import os
import time
from functools import partial
from typing import Any

import torch

from lowmem_ui import jobs
from lowmem_ui.data.findings import Findings, Unusable
from lowmem_ui.data.tokens.template import Template
from lowmem_ui.errors import InputError
from lowmem_ui.exports.prompting import tokenizer_of
from lowmem_ui.failures import lacking_memory
from lowmem_ui.hardware.readings import read_ram
from lowmem_ui.models.base import read_json
from lowmem_ui.models.facts import context_length
from lowmem_ui.models.tokenizer import end_tokens
from lowmem_ui.plan.forecast import Rows, workload_of
from lowmem_ui.plan.split import layout_for, leanest, room_on_machine, within_budget
from lowmem_ui.protocol import Notice, Result
from lowmem_ui.runs.changes import read_changes
from lowmem_ui.runs.chat_requests import ANSWER, LOAD, Answers, ChatModels, Question
from lowmem_ui.runs.checkpoints import ADAPTER_CONFIG
from lowmem_ui.runs.trained import Trained
from lowmem_ui.settings.schema import Budget, Recipe
from lowmem_ui.worker import compat
from lowmem_ui.worker.device import DTYPES, Device, open_device
from lowmem_ui.worker.generate import generate
from lowmem_ui.worker.model.attaching import attach, config_of
from lowmem_ui.worker.model.fitting import for_chat
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.weights import files
from lowmem_ui.worker.weights.fetching import fetch_in_job


class Chat:
    """A base model with one or two adapters. Each side of the chat ("tuned", "beside" or "base") answers separately."""

    def __init__(
        self, trained: Trained, device: Device, budget: Budget, send: jobs.Notify, beside: Trained | None = None
    ) -> None:
        adapters = {"tuned": trained, **({"beside": beside} if beside else {})}
        changes = [change for each in adapters.values() for change in read_changes(each.adapter).values()]
        if any(
            change.new_rows or (change.replacement and len(change.replacement.shape) > 1 and not change.a)
            for change in changes
        ):
            raise InputError(
                "This adapter replaces whole matrices, which a streamed chat cannot. Export it merged instead."
            )
        self._shares_a_batch = all(change.is_linear for change in changes)
        self._trained, self._budget, self._tokenizer = trained, budget, tokenizer_of(trained)
        # Each adapter is prompted with the template it was trained on; the base model uses the first adapter's.
        tokenizers = {"tuned": self._tokenizer, "base": self._tokenizer, "beside": beside and tokenizer_of(beside)}
        self._templates = {
            side: Template(each, Findings()) for side, each in tokenizers.items() if each and each.chat_template
        }
        self._sides = list(adapters)
        self._end_tokens = end_tokens(self._tokenizer, trained.generation_settings())
        self._rank = min(sum(read_json(each.adapter / ADAPTER_CONFIG).get("r", 16) for each in adapters.values()), 1024)
        fetch_in_job(trained.base, trained.quant, device.torch_device, send)
        # fp16 is only safe for a model that has been seen to stay within its range.
        self._compute = "fp32" if device.best_compute == "fp16" != trained.compute else device.best_compute
        self._model = StreamedModel(
            trained.base, trained.quant, device, DTYPES[self._compute], jobs.progress(send, "Quantising")
        )
        self._arrange(1, is_lean=True)  # DoRA reads the base weights as it loads, so they need a layout already.
        # Both adapters are matched to the model's names before either is attached, since PEFT renames what it wraps.
        fitted = {side: for_chat(self._model.module, each) for side, each in adapters.items()}
        self._tuned = self._model.module
        for side, adapter in fitted.items():
            tensors = {key: files.read(span) for key, span in adapter.tensors.items()}
            self._tuned = attach(self._tuned, config_of(adapter), tensors, side)

    def answer(self, request: Question, send: jobs.Send[Answers]) -> None:
        if request.strength != 1 and not self._shares_a_batch:
            raise InputError("PEFT cannot run this kind of adapter at another strength. Export it at that strength.")
        compat.set_strength(self._tuned, "tuned", request.strength)
        # The base gets its own earlier answers, or it would imitate the tuned ones.
        prompts = {
            side: self._prompt_ids(
                side,
                [{"role": each["role"], "content": each.get(side) or each["content"]} for each in request.messages],
            )
            for side in self._sides + ["base"] * request.with_base
        }
        length = max(map(len, prompts.values()))
        max_tokens = min(request.max_tokens, (context_length(self._trained.base.config) or 2**31) - length)
        if max_tokens < 1:
            raise InputError(f"The chat is {length} tokens, which leaves no room to answer. Start a new one.")
        # Every token reads the streamed layers again, so all sides go in one batch where PEFT allows it.
        for batch in [prompts] if self._shares_a_batch else [{side: prompts[side]} for side in prompts]:
            attempt = partial(self._generate, batch, max_tokens, request.temperature, send)
            try:
                attempt(is_lean=False)
                continue
            except Exception as error:
                if not lacking_memory(error):
                    raise
            attempt(is_lean=True)

    def _generate(
        self,
        prompts: dict[str, list[int]],
        max_tokens: int,
        temperature: float,
        send: jobs.Send[Answers],
        *,
        is_lean: bool,
    ) -> None:
        sides, length = list(prompts), max(map(len, prompts.values()))
        is_streamed = self._arrange(len(sides) * (length + max_tokens), is_lean=is_lean)
        options: dict[str, Any] = {"streamer": _Streamer(self._tokenizer, sides, send, is_streamed)}
        if len(sides) > 1:
            options["adapter_names"] = [side.replace("base", "__base__") for side in sides]
        options |= {"max_tokens": max_tokens, "temperature": temperature, "wrapper": self._tuned}
        self._tuned.set_adapter("beside" if sides == ["beside"] else "tuned", inference_mode=True)
        with self._tuned.disable_adapter() if sides == ["base"] else contextlib.nullcontext():
            generate(self._model, list(prompts.values()), self._end_tokens, **options)

    def _prompt_ids(self, side: str, messages: list[Any]) -> list[int]:
        """Tokenise the chat with this side's template. Without a template, the last message is a text to continue."""
        if side not in self._templates:
            return list(self._tokenizer.encode(messages[-1]["content"]))
        try:
            text = self._templates[side].render(messages, to_prompt=True)
        except Unusable as reason:
            raise InputError(f"The chat cannot go on, because {reason}. Start a new one.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _arrange(self, num_tokens: int, *, is_lean: bool) -> bool:
        """Choose and apply a layout for this many tokens, and return whether any layer must be streamed.

        It plans as if training on one row this long, which needs more memory than a key-value cache does.
        """
        device, recipe = self._model.device, Recipe(quant=self._trained.quant, rank=self._rank)
        workload = workload_of(self._trained.base, recipe, Rows([num_tokens], num_tokens), self._compute, device.kind)
        room = room_on_machine(self._budget, read_ram([os.getpid()]), device.memory())
        layout = (None if is_lean else layout_for(workload, room, self._budget)) or leanest(workload, device.home)
        self._model.arrange(layout)
        device.cap(within_budget(room, self._budget).vram_bytes)
        return layout.split()[device.home] < len(layout.homes)


class _Streamer:
    """Sends each side's whole answer so far, since a later token can change how earlier bytes read."""

    def __init__(self, tokenizer: Any, sides: list[str], send: jobs.Send[Answers], is_streamed: bool) -> None:
        self._tokenizer, self._sides, self._send, self._is_streamed = tokenizer, sides, send, is_streamed
        self._steps: list[list[int]] = []
        self._first_at = 0.0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() > 1:  # `generate` passes the prompt first.
            return
        self._steps.append(tokens.tolist())
        self._first_at = self._first_at or time.monotonic()
        texts = self._tokenizer.batch_decode(list(map(list, zip(*self._steps, strict=True))), skip_special_tokens=True)
        speed = (len(self._steps) - 1) / max(time.monotonic() - self._first_at, 1e-6) or None
        by_side = dict(zip(self._sides, texts, strict=True))
        self._send(Result(Answers(texts=by_side, tokens_per_second=speed, is_streamed=self._is_streamed)))

    def end(self) -> None:
        pass


def load(request: ChatModels, notify: jobs.Notify) -> Chat:
    device, warning = open_device(request.budget, cpu_if_full=True)
    if warning:
        notify(Notice(warning))
    return Chat(request.adapters[0], device, request.budget, notify, *request.adapters[1:])


if __name__ == "__main__":
    _loaded: list[Chat] = []
    jobs.serve(
        LOAD.handler(lambda request, send: _loaded.append(load(request, send))),
        ANSWER.handler(lambda request, send: _loaded[-1].answer(request, send)),
    )
