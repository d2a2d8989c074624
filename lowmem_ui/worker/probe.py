"""The job behind `lowmem doctor`: it tries torch, the card and bitsandbytes for real."""

from lowmem_ui import jobs


def _job(request: jobs.Message, send: jobs.Send) -> None:
    import torch

    from lowmem_ui.plan.settings import Budget
    from lowmem_ui.worker.device import choose_device

    device, warning = choose_device(Budget())
    send({"device": f"{device.torch_device}, computing in {device.best_compute}", "problem": warning})
    try:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        dequantize_4bit(*quantize_4bit(torch.ones(64, 64, device=device.torch_device), quant_type="nf4")).sum().item()
    except Exception as error:  # A missing library, a missing kernel and a failed launch each raise their own.
        reason = str(error).strip().partition("\n")[0]
        send({"problem": f"bitsandbytes fails here ({reason}), so nf4 and int8 will not work. Reinstall it."})


if __name__ == "__main__":
    jobs.serve(_job)
