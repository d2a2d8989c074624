"""The job behind `lowmem doctor`: it tries torch, the card, bitsandbytes, transformers and PEFT for real."""

from pathlib import Path

import torch

from lowmem_ui import failures, jobs
from lowmem_ui.plan.libraries import can_quantise
from lowmem_ui.plan.settings import Budget
from lowmem_ui.worker.device import Device, choose_device


def _job(request: jobs.Message, send: jobs.Send) -> None:
    device, warning = choose_device(Budget())
    description = f"{device.torch_device}, computing in {device.best_compute}"
    send({"facts": {"Training device": description}, "problem": warning})
    send(_try_quantising(device))

    # Only now, so that the device is reported even if transformers or PEFT does not load.
    from lowmem_ui.worker import rehearsal, self_check

    self_check.check_libraries()
    if request["tiny_model"]:
        rehearsal.save_tiny_model(Path(request["tiny_model"]))


def _try_quantising(device: Device) -> jobs.Message:
    if not can_quantise():  # Where it should be installed, the check of the versions says so.
        return {"facts": {"nf4 and int8": "not available without bitsandbytes"}}
    try:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        dequantize_4bit(*quantize_4bit(torch.ones(64, 64, device=device.torch_device), quant_type="nf4")).sum().item()
    except Exception as error:  # A missing library, a missing kernel and a failed launch each raise their own.
        reason = failures.one_line(error)
        return {"problem": f"bitsandbytes fails here ({reason}), so nf4 and int8 will not work. Reinstall it."}
    return {}


if __name__ == "__main__":
    jobs.serve(_job)
