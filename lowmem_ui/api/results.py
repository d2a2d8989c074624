"""What was trained: talk to it and export it. Both run in a process of their own."""

from collections.abc import Callable, Iterator
from typing import Any

from lowmem_ui import folders, jobs, system
from lowmem_ui.errors import InputError
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.settings import Budget, parse, parse_size
from lowmem_ui.runs.trained import Trained, find_trained


def chat(
    source: PathLike, prompt: str, *, base: str | None = None, max_tokens: int = 256, **budget: Any
) -> Iterator[str]:
    """The answer to `prompt`, piece by piece. `source` is a run, a checkpoint or a PEFT adapter folder."""
    if not prompt.strip() or max_tokens < 1:
        raise InputError("There is nothing to answer. Give a prompt, and max_tokens of at least 1.")
    trained = find_trained(source, base)
    request = {"prompt": prompt, "max_tokens": max_tokens, "budget": parse(Budget, budget).model_dump()}
    return (message["text"] for message in _job_on(trained, "lowmem_ui.worker.chat", request, "The chat"))


def export(
    source: PathLike,
    out: PathLike | None = None,
    *,
    to: str = "merged",
    base: str | None = None,
    shard_size: str | int = "5GB",
    on_progress: Callable[[str, int, int], None] | None = None,
) -> str:
    """Write the base with the adapter merged in, and return the folder. It appears whole or not at all."""
    if to != "merged":
        raise InputError(f"There is no export to {to!r}. Use merged.")
    trained = find_trained(source, base)
    target = (
        folders.typed_path(out) if out else folders.unused(folders.exports(), f"{folders.typed_path(source).name}-{to}")
    )
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not empty. Choose a new folder; nothing was overwritten.")
    with system.drafting(target) as draft:
        request = {"folder": str(draft), "shard_bytes": parse_size("shard_size", shard_size)}
        for message in _job_on(trained, "lowmem_ui.worker.export.merge", request, "The export"):
            if on_progress:
                on_progress(message["title"], message["done"], message["total"])
        system.publish(draft, target)
    return str(target)


def _job_on(trained: Trained, module: str, request: jobs.Message, title: str) -> Iterator[jobs.Message]:
    with trained.held() as held:
        yield from jobs.messages(module, {**request, "trained": held.model_dump(mode="json")}, title=title)
