"""A run's events, folded together as they arrive, so that a poll reads only what is new."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from lowmem_ui.runs.events import Event, read_events
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.series import Series

State = Literal["queued", "starting", "running", "waiting", "stopped", "interrupted", "failed", "finished"]
_RECENT_STEPS, _MOST_MARKS = 20, 100
_LONGEST_GAP_SECONDS = 60  # The time for which a run stood still is left out of its clock.


class Note(TypedDict):
    step: int
    text: str


class Evaluation(TypedDict):
    step: int
    loss: float
    reward_accuracy: NotRequired[float]  # In dpo, the share of pairs in which the chosen answer has gained more.
    reward_margin: NotRequired[float]


class Sample(TypedDict):
    prompt: str
    base: str
    latest: str | None  # The answer at `step`.
    step: int | None


class Mark(TypedDict):
    seconds: float
    text: str


@dataclass
class History:
    state: State = "interrupted"
    activity: str = ""
    step: int = 0
    steps: deque[Event] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    losses: dict[int, float] = field(default_factory=dict)  # A killed supervisor can take a few steps' events with it.
    evaluations: dict[int, Evaluation] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    peak_ram_bytes: int = 0
    curve: Series = field(default_factory=Series)  # Step and loss.
    memory: Series = field(default_factory=Series)  # Seconds, RAM and VRAM.
    saves: deque[Mark] = field(default_factory=lambda: deque(maxlen=_MOST_MARKS))
    decisions: deque[Mark] = field(default_factory=lambda: deque(maxlen=_MOST_MARKS))
    _latest: dict[str, Event] = field(default_factory=dict)
    _seconds: float = 0
    _time: float | None = None
    _offset: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def last(self, kind: str, name: str) -> Any:
        return self._latest.get(kind, {}).get(name)

    def samples(self) -> list[Sample]:
        base, tuned = self._latest.get("sampled base"), self._latest.get("sampled tuned", {})
        answers = zip_longest(base["prompts"], base["answers"], tuned.get("answers", [])) if base else []
        return [{"prompt": p, "base": b, "latest": latest, "step": tuned.get("step")} for p, b, latest in answers]

    def _add(self, event: Event) -> None:
        earlier, self._latest[event["kind"]] = self._latest.get(event["kind"], event), event
        self._seconds += min(max(event["time"] - (self._time or event["time"]), 0), _LONGEST_GAP_SECONDS)
        self._time = event["time"]
        match event["kind"]:
            case "activity" | "ended":
                self.state, self.activity = event["state"], event["text"]
            case "device" if (earlier["card"], earlier.get("ranks", 1)) != (event["card"], event.get("ranks", 1)):
                self.steps.clear()  # Their speed was another device's.
            case "resumed":
                self._rewind(event["step"])
            case "step":
                self.step = event["step"]
                self.losses[self.step] = event["loss"]
                self.curve.add(self.step, event["loss"])
                self.steps.append(event)
                self.peak_ram_bytes = max(self.peak_ram_bytes, event["peak_ram_bytes"])
            case "evaluated":
                measures = {name: event[name] for name in Evaluation.__annotations__ if name in event}
                self.evaluations[event["step"]] = cast(Evaluation, measures)
            case "sampled":
                self._latest[f"sampled {event['side']}"] = event
            case "reading":
                self.memory.add(self._seconds, event["ram_bytes"], event["vram_bytes"])
            case "saved":
                self.saves.append({"seconds": self._seconds, "text": f"Saved step {event['step']}"})
            case "note":
                self.notes.append({"step": event.get("step", self.step), "text": event["text"]})
                self.decisions.append({"seconds": self._seconds, "text": event["text"]})

    def _rewind(self, step: int) -> None:
        """The steps after a checkpoint are about to be taken again."""
        self.step = step
        self.evaluations = {at: found for at, found in self.evaluations.items() if at <= step}
        if max(self.losses, default=0) > step:
            self.losses, self.curve = {at: loss for at, loss in self.losses.items() if at <= step}, Series()
            for entry in self.losses.items():
                self.curve.add(*entry)


@contextlib.contextmanager
def history_of(run: RunFolder) -> Iterator[History]:
    events = run.events_so_far()
    history = _cached(events, run.record.created, events.stat().st_ino if events.exists() else 0)
    with history._lock:
        if history._offset > (events.stat().st_size if events.exists() else 0):  # An older copy has been restored.
            vars(history).update(vars(History(_lock=history._lock)))
        for event, history._offset in read_events(events, history._offset):  # noqa: B020
            history._add(event)
        yield history


@lru_cache(maxsize=64)
def _cached(events: Path, created: float, identity: int) -> History:
    return History()
