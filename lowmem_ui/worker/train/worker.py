"""A training worker from start to end: it opens the device, downloads the model, trains and picks an exit code."""

import contextlib
import os
import time
from dataclasses import replace

from lowmem_ui.errors import JobError
from lowmem_ui.failures import lacking_memory
from lowmem_ui.models import outages
from lowmem_ui.models.lean_copy import download_bytes
from lowmem_ui.protocol import Notice
from lowmem_ui.runs.events import ActivityChanged, DeviceChosen
from lowmem_ui.runs.supervisor import OUT_OF_MEMORY_EXIT, RESTART_EXIT
from lowmem_ui.runs.worker_process import WorkerContext, run_to_end
from lowmem_ui.words import in_words
from lowmem_ui.worker.device import Device, open_device
from lowmem_ui.worker.memory import WAITS_FOR_ROOM, ChangesDevice, NeedsFreshProcess
from lowmem_ui.worker.train.finite import OverflowsFp16
from lowmem_ui.worker.train.loop import Training
from lowmem_ui.worker.train.rank_group import GlooRankGroup, RankGroup, RankLost
from lowmem_ui.worker.train.start import find_start, progress_reporter
from lowmem_ui.worker.weights.fetching import fetch
from lowmem_ui.worker.weights.watch import WeightsChanged

_FULL_CARD_PAUSE_SECONDS = 10


def live(context: WorkerContext) -> int:
    """Open the device, join the other ranks, train, and return the process's exit code."""
    budget, options, report = context.run.read_budget(), context.options, context.report
    try:
        device, warning = open_device(budget, options.get("device"))
    except RuntimeError as error:
        if lacking_memory(error) is None:
            raise
        text = "There is too little memory for the card to start." + WAITS_FOR_ROOM
        report(ActivityChanged("waiting", text))
        time.sleep(_FULL_CARD_PAUSE_SECONDS)
        return RESTART_EXIT
    num_ranks = int(os.environ.get("WORLD_SIZE", 1))
    report(DeviceChosen(card=device.uuid, ranks=num_ranks))
    if warning:
        report(Notice(warning))
    ranks = GlooRankGroup(options.get("store")) if num_ranks > 1 else RankGroup()
    device.shares_ram = ranks.local_size > 1
    return work_on(replace(context, options={**options, "had_no_vram": budget.vram == 0}), device, ranks)


def work_on(context: WorkerContext, device: Device, ranks: RankGroup | None = None) -> int:
    """Train until the run ends or this process must be replaced, and return the exit code."""
    group, report = ranks or RankGroup(), context.report

    def download_and_train() -> None:
        _download(context, device)
        with contextlib.suppress(OverflowsFp16):
            return _train(context, device, group, avoid_fp16=False)
        report(Notice("This model overflows in fp16. The run goes on in fp32, which is slower but safe."))
        device.release_memory()
        return _train(context, device, group, avoid_fp16=True)

    try:
        return run_to_end(download_and_train, report, leads=group.leads)
    # Our supervisor knows which rank failed; another launcher restarts the run only on a non-zero exit code.
    except RankLost:
        return 0 if "store" in context.options else 1
    except NeedsFreshProcess:
        return OUT_OF_MEMORY_EXIT
    except (ChangesDevice, WeightsChanged) as change:
        if group.leads or isinstance(change, WeightsChanged):
            report(Notice(str(change)))
        return RESTART_EXIT


def _download(context: WorkerContext, device: Device) -> None:
    base, report, waiting_for = context.run.record.base, context.report, ""

    def on_wait(reason: str) -> None:
        nonlocal waiting_for
        if reason != waiting_for:
            text = f"{reason}. What has arrived is kept, and the download goes on by itself."
            report(Notice(text))
            report(ActivityChanged("waiting", text))
        waiting_for = reason
        context.check_requests()

    def on_progress(done: int, total: int) -> None:
        nonlocal waiting_for
        waiting_for = ""
        report_progress(done, total)

    with outages.transferring(on_wait):
        quant = context.run.record.recipe.quant
        title = f"Downloading {in_words(download_bytes(base, quant))}"
        report_progress = progress_reporter(report, context.check_requests, title, is_downloading=True)
        fetch(base, quant, device.torch_device, on_progress)


def _train(context: WorkerContext, device: Device, ranks: RankGroup, *, avoid_fp16: bool) -> None:
    context.report(ActivityChanged("starting", "Loading the model"))
    start = find_start(context.run, device, ranks, context.report, avoid_fp16=avoid_fp16)
    training, options = Training(context, device, ranks, start), context.options
    if options.get("restarted") or avoid_fp16:
        training.saver.save_after_fault()
    if failed_ram_bytes := options.get("failed_ram_bytes"):
        training.memory.start_leaner_than(failed_ram_bytes, "ram")
    if (failed_vram_bytes := options.get("failed_vram_bytes")) and device.home == "vram":
        training.memory.start_leaner_than(failed_vram_bytes, "vram")
    training.memory.devices = options.get("devices", training.memory.devices)
    training.memory.had_no_vram = options.get("had_no_vram", False)
    training.memory.may_ask_for_fresh_process = not options.get("was_out_of_memory")
    try:
        training.run()
    except (RankLost, JobError, WeightsChanged):
        training.saver.save_now()
        raise
