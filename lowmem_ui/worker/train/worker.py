"""One worker's life, from the download to the way in which it ends."""

import os
import time
from collections.abc import Callable

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.failures import lacking_memory
from lowmem_ui.plan import outages
from lowmem_ui.runs.events import Report
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.ranks import Briefing
from lowmem_ui.runs.supervisor import OUT_OF_MEMORY_EXIT, RESTART_EXIT
from lowmem_ui.words import in_words
from lowmem_ui.worker.device import Device, choose_device
from lowmem_ui.worker.train.finite import OverflowsFp16
from lowmem_ui.worker.train.loop import Training
from lowmem_ui.worker.train.requests import Interrupted, Paused, Stopped
from lowmem_ui.worker.train.start import find_start, progress_reporter
from lowmem_ui.worker.train.steward import ChangesDevice, NeedsFreshProcess
from lowmem_ui.worker.train.team import GlooTeam, RankLost, Team
from lowmem_ui.worker.weights.watch import WeightsChanged

_FULL_CARD_PAUSE_SECONDS = 10


def live(run: RunFolder, briefing: Briefing, report: Report, must_end: Callable[[], bool]) -> int:
    budget = run.read_budget()
    try:
        device, warning = choose_device(budget, briefing.get("device"))
    except RuntimeError as error:
        if lacking_memory(error) is None:
            raise
        text = "The card is too full for CUDA to start. The run waits, and goes on by itself when there is room."
        report("activity", state="waiting", text=text)
        time.sleep(_FULL_CARD_PAUSE_SECONDS)
        return RESTART_EXIT
    num_ranks = int(os.environ.get("WORLD_SIZE", 1))
    report("device", card=device.uuid, ranks=num_ranks)
    if warning:
        report("note", text=warning)
    team = GlooTeam(briefing.get("store")) if num_ranks > 1 else Team()
    device.shares_ram = team.size_here > 1
    return work_on(run, device, {**briefing, "had_no_vram": budget.vram == 0}, report, must_end, team)


def work_on(
    run: RunFolder,
    device: Device,
    briefing: Briefing,
    report: Report,
    must_end: Callable[[], bool],
    team: Team | None = None,
) -> int:
    """Train until the run ends or this process must, and return its exit code."""
    team = team or Team()
    try:
        _download(run, report, must_end)
        try:
            _train(run, device, team, briefing, report, must_end, avoid_fp16=False)
            overflowed = False
        except OverflowsFp16:
            overflowed = True
        if overflowed:
            report("note", text="This model overflows in fp16. The run goes on in fp32, which is slower but safe.")
            device.give_back()
            _train(run, device, team, briefing, report, must_end, avoid_fp16=True)
    except Stopped:
        report("ended", state="stopped", text="")
    except Interrupted:
        pass
    except RankLost:
        return 0 if "store" in briefing else 1  # Our supervisor knows who failed; a launcher restarts only on failure.
    except Paused:
        return RESTART_EXIT
    except NeedsFreshProcess:
        return OUT_OF_MEMORY_EXIT
    except (ChangesDevice, WeightsChanged) as change:
        if team.leads or isinstance(change, WeightsChanged):
            report("note", text=str(change))
        return RESTART_EXIT
    except (InputError, JobError) as error:
        report("note", text=str(error))
        report("ended", state="failed", text=str(error))
        return 0 if team.leads else 1
    else:
        report("ended", state="finished", text="")
    return 0


def _download(run: RunFolder, report: Report, must_end: Callable[[], bool]) -> None:
    base, waiting_for = run.record.base, ""

    def check_requests() -> None:
        if must_end():
            raise Interrupted
        if run.stop_request.exists():
            raise Stopped
        if run.pause_request.exists():
            raise Paused

    def on_wait(reason: str) -> None:
        nonlocal waiting_for
        if reason != waiting_for:
            text = f"{reason}. What has arrived is kept, and the download goes on by itself."
            report("note", text=text)
            report("activity", state="waiting", text=text)
        waiting_for = reason
        check_requests()

    def on_progress(done: int, total: int) -> None:
        nonlocal waiting_for
        waiting_for = ""
        report_progress(done, total)

    with outages.transferring(on_wait):
        report_progress = progress_reporter(report, check_requests, f"Downloading {in_words(base.download_bytes())}")
        base.download(on_progress)


def _train(
    run: RunFolder,
    device: Device,
    team: Team,
    briefing: Briefing,
    report: Report,
    must_end: Callable[[], bool],
    *,
    avoid_fp16: bool,
) -> None:
    report("activity", state="starting", text="Loading the model")
    training = Training(
        run, device, team, find_start(run, device, team, report, avoid_fp16=avoid_fp16), report, must_end
    )
    if briefing.get("restarted") or avoid_fp16:
        training.saver.brace()
    if failed_ram_bytes := briefing.get("failed_ram_bytes"):
        training.steward.start_leaner_than(failed_ram_bytes, "ram")
    if (failed_vram_bytes := briefing.get("failed_vram_bytes")) and device.home == "vram":
        training.steward.start_leaner_than(failed_vram_bytes, "vram")
    training.steward.devices = briefing.get("devices", training.steward.devices)
    training.steward.had_no_vram = briefing.get("had_no_vram", False)
    training.steward.may_ask_for_fresh_process = not briefing.get("was_out_of_memory")
    try:
        training.run()
    except (RankLost, JobError, WeightsChanged):
        training.saver.save_now()
        raise
