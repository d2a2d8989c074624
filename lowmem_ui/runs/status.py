"""A run's status, derived from its locks and its events. No flag is stored that a crash could leave wrong."""

import math
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypedDict

from lowmem_ui.errors import InputError
from lowmem_ui.plan.schedule import steps_between_evaluations
from lowmem_ui.plan.settings import Budget
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.events import Event, read_events
from lowmem_ui.runs.folder import RunFolder, all_runs

State = Literal["starting", "running", "waiting", "stopped", "interrupted", "failed", "finished"]
LIVE_STATES = ("starting", "running", "waiting")
_RECENT_STEPS = 20


class EvalLoss(TypedDict):
    step: int
    loss: float


class Note(TypedDict):
    step: int
    text: str


class Status(TypedDict):
    name: str
    folder: str
    model: str
    state: State
    activity: str  # What a live run is doing, or why one failed.
    step: int
    total_steps: int
    seconds_left: float | None
    losses: list[float]
    eval_losses: list[EvalLoss]
    tokens_per_second: float | None
    layers: dict[str, int]
    adapter: str | None
    best_adapter: str | None
    checkpoints: list[str]
    save_interval_seconds: float | None
    budget: dict[str, int | None]
    worker_pid: int | None
    card: str | None  # The UUID of a live run's card: empty on the CPU, None until it has chosen.
    peak_ram_bytes: int
    vram_bytes: int
    notes: list[Note]


@dataclass
class _History:
    """Events folded together. `offset` is how far the log has been read, so that a poll reads only what is new."""

    offset: int = 0
    state: State = "interrupted"
    activity: str = ""
    steps: list[Event] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    evaluations: dict[int, float] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    latest: dict[str, Event] = field(default_factory=dict)
    step: int = 0
    peak_ram_bytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, event: Event) -> None:
        self.latest[event["kind"]] = event
        match event["kind"]:
            case "activity" | "ended":
                self.state, self.activity = event["state"], event["text"]
            case "resumed":  # Steps after the checkpoint are about to be taken again.
                self.step = event["step"]
                del self.losses[self.step :]
                self.evaluations = {step: loss for step, loss in self.evaluations.items() if step <= self.step}
            case "step":
                self.step = event["step"]
                self.losses.append(event["loss"])
                self.steps = [*self.steps[1 - _RECENT_STEPS :], event]
                self.peak_ram_bytes = max(self.peak_ram_bytes, event["peak_ram_bytes"])
            case "evaluated":
                self.evaluations[event["step"]] = event["loss"]
            case "note":
                self.notes.append({"step": event.get("step", self.step), "text": event["text"]})

    def last(self, kind: str, name: str) -> Any:
        return self.latest.get(kind, {}).get(name)


@lru_cache(maxsize=32)
def _history_of(events: Path, created: float) -> _History:
    return _History()


def read_status(run: RunFolder) -> Status:
    is_live = run.is_live()  # Before the events: a run that ends in between has written its last one.
    history = _history_of(run.events, run.record.created)
    with history.lock:
        for event, history.offset in read_events(run.events, history.offset):  # noqa: B020
            history.add(event)
        return _status(run, history, is_live)


def live_statuses() -> list[Status]:
    statuses = []
    for run in all_runs():
        with suppress(InputError, OSError):
            statuses += [read_status(run)] if run.is_live() else []
    return statuses


def _status(run: RunFolder, history: _History, is_live: bool) -> Status:
    saved = [path for path in checkpoints.listed(run.checkpoints) if checkpoints.is_whole(path, thorough=False)]
    adapters = {checkpoints.step_of(path): str(path) for path in saved}
    has_result = checkpoints.is_whole(run.adapter, thorough=False)
    if has_result:
        adapters[run.record.total_steps] = str(run.adapter)
    judged = [step for step in adapters if step in history.evaluations]
    state = _state(history.state, is_live, has_result)
    seconds = sum(step["seconds"] for step in history.steps)
    return {
        "name": run.path.name,
        "folder": str(run.path),
        "model": run.record.base.name,
        "state": state,
        "activity": history.activity if state == history.state else "",
        "step": history.step,
        "total_steps": run.record.total_steps,
        "seconds_left": _seconds_left(run, history),
        "losses": list(history.losses),
        "eval_losses": [{"step": step, "loss": loss} for step, loss in sorted(history.evaluations.items())],
        "tokens_per_second": sum(step["tokens"] for step in history.steps) / seconds if seconds else None,
        "layers": history.last("layout", "layers") or {"vram": 0, "ram": 0, "disk": 0},
        "adapter": adapters[max(adapters)] if adapters else None,
        "best_adapter": adapters[min(judged, key=history.evaluations.__getitem__)] if judged else None,
        "checkpoints": [str(path) for path in saved],
        "save_interval_seconds": history.last("save_interval", "seconds"),
        "budget": (run.read_budget() or Budget()).model_dump(),
        "worker_pid": history.last("worker", "pid") if is_live else None,
        "card": history.last("device", "card") if is_live else None,
        "peak_ram_bytes": history.peak_ram_bytes,
        "vram_bytes": (history.last("step", "vram_bytes") or 0) if is_live else 0,
        "notes": list(history.notes),
    }


def _state(reported: State, is_live: bool, has_result: bool) -> State:
    if is_live:  # A run has ended only when its processes are gone, so that it can be resumed at once.
        return reported if reported in LIVE_STATES else "running"
    if has_result:
        return "finished"
    return reported if reported in ("stopped", "failed") else "interrupted"


def _seconds_left(run: RunFolder, history: _History) -> float | None:
    if not history.steps:
        return None
    steps_left = run.record.total_steps - history.step
    step_seconds: float = sum(step["seconds"] for step in history.steps) / len(history.steps)
    evaluations_left = math.ceil(steps_left / steps_between_evaluations(run.record.recipe, run.record.total_steps))
    return steps_left * step_seconds + evaluations_left * float(history.last("evaluated", "seconds") or 0)
