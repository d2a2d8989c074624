"""The job behind `lowmem doctor`: it tries torch, the card, bitsandbytes, transformers and PEFT for real."""

import torch

from lowmem_ui import failures, jobs
from lowmem_ui.hardware.libraries import can_quantise
from lowmem_ui.protocol import Result
from lowmem_ui.runs.checks import PROBE, Diagnosis, ProbeRequest
from lowmem_ui.settings.schema import Budget
from lowmem_ui.worker.device import Device, open_device


def _job(request: ProbeRequest, send: jobs.Send[Diagnosis]) -> None:
    device, warning = open_device(Budget())
    description = f"{device.torch_device}, computing in {device.best_compute}"
    send(Result(Diagnosis(facts={"Training device": description}, problems=[warning] if warning else [])))
    send(Result(_try_quantising(device)))

    # Imported only now, so that the device is reported even if transformers or PEFT does not load.
    from lowmem_ui.worker import rehearsal, self_check

    self_check.check_libraries()
    if request.tiny_model:
        rehearsal.save_tiny_model(request.tiny_model)


def _try_quantising(device: Device) -> Diagnosis:
    if not can_quantise():  # If bitsandbytes ought to be installed here, the version check reports that it is missing.
        return {"facts": {"nf4 and int8": "not available without bitsandbytes"}, "problems": []}
    try:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        dequantize_4bit(*quantize_4bit(torch.ones(64, 64, device=device.torch_device), quant_type="nf4")).sum().item()
    except Exception as error:  # A missing library, a missing kernel and a failed launch each raise their own.
        reason = failures.one_line(error)
        return {
            "facts": {},
            "problems": [f"bitsandbytes fails here ({reason}), so nf4 and int8 will not work. Reinstall it."],
        }
    return {"facts": {}, "problems": []}


if __name__ == "__main__":
    jobs.serve(PROBE.handler(_job))
