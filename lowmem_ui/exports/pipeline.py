"""One export from start to end: decide, write, check, and give the folder its name."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TypedDict

from lowmem_ui import jobs, system
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.exports import contents
from lowmem_ui.exports.contents import RECORD, is_export
from lowmem_ui.exports.draft import Draft
from lowmem_ui.exports.model_card import CARD, model_card
from lowmem_ui.exports.order import Order
from lowmem_ui.exports.verdict import Check, judge, not_checked
from lowmem_ui.plan.devices import card_preference
from lowmem_ui.plan.exporting import choose_device, estimated_bytes, gguf_obstacle, require_room
from lowmem_ui.plan.facts import stored_quantisation
from lowmem_ui.plan.libraries import require_quantiser
from lowmem_ui.plan.readings import read_disk, usable_cards
from lowmem_ui.plan.settings import Budget, Export
from lowmem_ui.privacy import redacted
from lowmem_ui.runs.checkpoints import ADAPTER_WEIGHTS
from lowmem_ui.runs.folder import RunFolder, all_runs
from lowmem_ui.runs.status import live_statuses
from lowmem_ui.runs.trained import Trained
from lowmem_ui.words import in_words


class Phase(TypedDict):
    title: str
    done: int
    total: int  # 0 where it is not known.
    seconds_left: float | None


class ExportPlan(TypedDict):
    folder: str
    to: str
    size_bytes: int  # An estimate.
    download_bytes: int
    free_bytes: int
    device: str
    device_reason: str


class Exported(TypedDict):
    folder: str
    to: str
    size_bytes: int
    device: str
    notes: list[str]
    check: Check
    usage: str  # How to use it where it has gone.


OnProgress = Callable[[Phase], None]


def plan(trained: Trained, settings: Export, draft: Draft) -> ExportPlan:
    """Refuses what can be known to fail."""
    draft.require_free()
    _require_harmless(trained, draft.target.resolve())
    base, target, is_adapter = trained.base, draft.target, settings.to == "adapter"
    if settings.to == "gguf" and (obstacle := gguf_obstacle(base.config)):
        raise InputError(obstacle)
    if settings.merge_into not in (None, stored := stored_quantisation(base.config)) and stored:
        raise InputError(f"{base.name} comes quantised. To merge into the original weights, name them with --base.")
    require_quantiser(settings.to, *([] if is_adapter else [settings.merge_into or trained.quant, stored]))
    size = (trained.adapter / ADAPTER_WEIGHTS).stat().st_size if is_adapter else estimated_bytes(base, settings)
    download = 0 if is_adapter else base.download_bytes()
    require_room([(target, max(size - draft.written_bytes(), 0)), (base.folder, download)])
    device, reason = _device(trained, settings)
    return {
        "folder": str(target),
        "to": settings.to,
        "size_bytes": size,
        "download_bytes": download,
        "free_bytes": read_disk(target).free_bytes,
        "device": device,
        "device_reason": reason,
    }


def _require_harmless(trained: Trained, target: Path) -> None:
    runs = all_runs()
    for folder in filter(None, [trained.run, *(run.path for run in runs)]):
        if target.is_relative_to(folder.resolve()):
            raise InputError(f"{target} is inside the run {folder.name}, and would be deleted with it. Choose another.")
    if not is_export(target):  # Nothing will be replaced.
        return
    bases = [trained.base]
    for run in runs:
        with suppress(InputError, OSError):
            bases.append(run.record.base)
    needed = [trained.adapter, *(Path(base.name) for base in bases if base.is_local)]
    if any(path.resolve().is_relative_to(target) for path in needed):
        raise InputError(f"{target} is this export's source, or a run's base model. Choose a new folder.")


def _device(trained: Trained, settings: Export) -> tuple[str, str]:
    budget = RunFolder(trained.run).read_budget() if trained.run else None
    cards = usable_cards()
    allowed = [cards[index] for index in card_preference(budget or Budget(), cards)]
    if cards and not allowed and settings.device is None:
        return "cpu", "The CPU does the work: this run's budget allows no card."
    on_cards = [run for run in live_statuses() if run["budget"]["vram"] != 0 and not run["is_paused"]] if cards else []
    in_use = [None if run["card"] and run["budget"]["devices"] else run["card"] for run in on_cards]
    return choose_device(settings.device, cards, [*in_use, *(card.uuid for card in cards if card not in allowed)])


def export(trained: Trained, settings: Export, draft: Draft, *, check: bool, on_progress: OnProgress) -> Exported:
    decided = plan(trained, settings, draft)
    notes = [decided["device_reason"]]
    with trained.held() as held:
        order = Order(trained=held, settings=settings, name=trained.name, folder=draft.target, device=decided["device"])
        with draft.filling(order.fingerprint()) as order.folder:
            if kept := draft.written_bytes():
                notes.append(f"It went on from an interrupted export, which had written {in_words(kept)}.")
            _write(order, draft, notes, on_progress)
            difference = trained.base_difference()
            verdict = _check(order, difference, notes, on_progress) if check else not_checked("that was turned off")
            if verdict["verdict"] == "unchecked" and difference:
                verdict["text"] = (
                    f"Warning: the base differs from the one that was trained on ({difference}). {verdict['text']}"
                )
            system.write_file(order.folder / CARD, model_card(order, verdict).encode())
            size = draft.written_bytes()
            record = {"to": settings.to, "size_bytes": size, "device": order.device, "notes": notes, "check": verdict}
            record |= {"source": trained.identity, **contents.describe(order.folder)}
            system.write_file(order.folder / RECORD, json.dumps(record, indent=2).encode())
    return read_export(draft.target)


def read_export(folder: Path) -> Exported:
    if not is_export(folder):
        raise InputError(f"{folder} is not an export. Give a folder that `lowmem export` wrote.")
    record = {name: value for name, value in contents.read_record(folder).items() if name in Exported.__annotations__}
    return {"folder": str(folder), "usage": "", **record}  # type: ignore[typeddict-item]


def push(folder: Path | None, repo: str, token: str | None, *, public: bool, on_progress: OnProgress) -> str:
    """Upload `folder`, or with None only make sure that it could be. Returns the repository's address."""
    request = {"folder": folder and str(folder), "repo": repo.strip(), "token": token, "public": public}
    (answer,) = _followed("lowmem_ui.exports.upload", request, "The upload", [], on_progress)
    return str(answer["url"])


def _write(order: Order, draft: Draft, notes: list[str], on_progress: OnProgress) -> None:
    try:
        list(
            _followed("lowmem_ui.worker.export.write", order.model_dump(mode="json"), "The export", notes, on_progress)
        )
    except JobError as error:
        if not draft.written_bytes():
            raise
        kept = f"What it wrote is kept in {draft.folder}, and the same export goes on from there."
        raise JobError(f"{error}\n{kept}") from None


def _check(order: Order, base_difference: str, notes: list[str], on_progress: OnProgress) -> Check:
    try:
        request = order.model_dump(mode="json")
        (answer,) = _followed("lowmem_ui.worker.export.check", request, "The check", notes, on_progress)
    except InputError as error:
        return not_checked(redacted(str(error).replace(order.trained.base.name, order.trained.base.public_name)))
    except jobs.JobDied as error:  # The verdict goes into the model card, so it quotes nothing that may hold a path.
        kind = re.match(r"\w+Error\b", error.death.last_words)
        return not_checked(f"the check {error.death.cause}{f' ({kind[0]})' if kind else ''}")
    except JobError:
        return not_checked("the check failed")
    into_other_weights = order.settings.to != "adapter" and order.merged_quant != order.trained_quant
    return judge(
        answer["predictions"], order.settings, into_other_weights=into_other_weights, base_difference=base_difference
    )


def _followed(
    module: str, request: jobs.Message, title: str, notes: list[str], on_progress: OnProgress
) -> Iterator[jobs.Message]:
    """A job's messages, apart from its notes and its progress."""
    on_progress({"title": f"{title} is starting", "done": 0, "total": 0, "seconds_left": None})
    beginnings: dict[str, tuple[float, int]] = {}
    with closing(jobs.messages(module, request, title=title)) as messages:
        for message in messages:
            if "note" in message:
                notes.append(message["note"])
            elif "title" in message:
                done, total, now = message["done"], message["total"], time.monotonic()
                began, done_then = beginnings.setdefault(message["title"], (now, done))
                left = (now - began) * (total - done) / (done - done_then) if done > done_then else None
                on_progress({"title": message["title"], "done": done, "total": total, "seconds_left": left})
            else:
                yield message
