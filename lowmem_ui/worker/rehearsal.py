"""The job in `lowmem doctor --full` that makes a real run go out of memory, and the tiny model that it trains."""

import contextlib
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lowmem_ui import jobs
from lowmem_ui.errors import JobError
from lowmem_ui.protocol import Message, Result
from lowmem_ui.runs.checks import REHEARSAL, RehearsalRequest
from lowmem_ui.runs.event_log import EventLog
from lowmem_ui.runs.events import ActivityChanged, StepTaken
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.worker_process import WorkerContext
from lowmem_ui.worker.device import Device, open_device
from lowmem_ui.worker.memory import WAITS_FOR_ROOM
from lowmem_ui.worker.train.worker import work_on

_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
_IMPOSSIBLE_BYTES = 2**50


def save_tiny_model(folder: Path) -> None:
    """Save a randomly initialised Llama of 0.6 million weights, with a byte-level tokenizer."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    options = {"eos_token": "<|end|>", "chat_template": _TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(tokens), num_hidden_layers=4, initializer_range=0.05, bos_token_id=None, eos_token_id=1
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def _train(run: RunFolder, device: Device, starve_after: int | None = None, stop_after: int | None = None) -> None:
    """Run a training worker in this process, forcing an out-of-memory error in the step after `starve_after`."""

    def ask_too_much(*_: object) -> None:
        cleanup.close()
        torch.empty(_IMPOSSIBLE_BYTES, dtype=torch.uint8, device=device.torch_device)

    def report(event: Message) -> None:
        log.report(event)
        match event:
            case ActivityChanged(state="waiting"):  # A real run would wait indefinitely; a rehearsal fails instead.
                raise JobError(event.text.removesuffix(WAITS_FOR_ROOM))
            case StepTaken() if event.step == starve_after:
                cleanup.enter_context(torch.nn.modules.module.register_module_forward_hook(ask_too_much))
            case StepTaken() if event.step == stop_after:
                run.stop_request.touch()

    with contextlib.closing(EventLog(run.events)) as log, contextlib.ExitStack() as cleanup:
        work_on(WorkerContext(run, report), device)


def _job(request: RehearsalRequest, send: jobs.Send[None]) -> None:
    undisturbed, disturbed = RunFolder(request.undisturbed), RunFolder(request.disturbed)
    device, _ = open_device(undisturbed.read_budget())
    _train(undisturbed, device)
    send(Result(None))
    _train(disturbed, device, request.starve_after, request.stop_after)


if __name__ == "__main__":
    jobs.serve(REHEARSAL.handler(_job))
