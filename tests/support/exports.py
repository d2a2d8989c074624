"""Exports whose jobs run inside the test's own process, which spares their imports and lets a fault be put exactly."""

import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers

from lowmem_ui import api, jobs
from lowmem_ui.exports.order import Order
from lowmem_ui.plan.base import find_base
from lowmem_ui.plan.settings import Recipe
from lowmem_ui.runs.progress import Progress
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.export import check, write
from lowmem_ui.worker.train.checkpoint import State
from tests.support import stock
from tests.support.engine import build_stepper

INPUT_IDS = torch.arange(3, 43).view(2, 20)


def export(source, out, *, on=None, check=False, **options):
    with mock.patch.object(jobs, "messages", lambda module, request, title: _job(module, request, on or Device())):
        result = api.export(source, out, check=check, **options)
    return result if check else Path(result["folder"])


def _job(module, request, device):
    order, sent = Order.model_validate(request), []
    if module.endswith("write"):
        write.write(order, device, sent.append)
    else:
        sent.append({"predictions": check.measure_anywhere(order, device, sent.append)})
    yield from sent


def our_adapter(model, folder, quant="none"):
    stepper = build_stepper(model, Recipe(rank=4, alpha=8, quant=quant), Device())
    State.of(stepper.adapter, {}, Progress(base=find_base(str(model)), quant=quant, compute="fp32"), {}).write(folder)
    return folder


def foreign_adapter(model, folder, *, before=lambda base: None, **options):
    """Made and saved by PEFT alone, with everything that it trains moved off its start. Returns the live model."""
    base = stock.load_base(model)
    before(base)
    torch.manual_seed(2)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **options})
        tuned = peft.get_peft_model(base, config).eval()
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight += 0.04 * torch.randn_like(weight)
        tuned.save_pretrained(folder)
    return tuned


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def logits(model):
    with torch.no_grad():
        return model(INPUT_IDS).logits
