"""The job that tokenises data: into a run's folder, or back to the caller for a look at it."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lowmem_ui import jobs, system
from lowmem_ui.data.examples import Example, read_examples
from lowmem_ui.data.tokens import HELD_OUT, IGNORED, TRAINING, Row, RowFile, write_rows
from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import CHAT_TEMPLATE
from lowmem_ui.plan.settings import Recipe
from lowmem_ui.words import counted

if TYPE_CHECKING:
    from lowmem_ui.data.encode import Encoder

_AUTO_HELD_OUT_SHARE, _AUTO_HELD_OUT_MOST = 0.05, 128


def _job(request: jobs.Message, send: jobs.Send) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it, for 250 MB.
    from lowmem_ui.data.encode import Encoder
    from lowmem_ui.data.tokenizer import load_tokenizer
    from lowmem_ui.data.vocabulary import gguf_obstacle

    recipe = Recipe.model_validate(request["recipe"])
    assert recipe.max_length is not None
    encoder = Encoder(load_tokenizer(Path(request["model_folder"])), recipe.max_length)
    if obstacle := gguf_obstacle(encoder.tokenizer):
        send({"gguf_obstacle": obstacle})
    if "folder" not in request:
        for example in _learnable(encoder, Path(request["data"]), recipe, send):
            send({"example": example})
        return
    folder = Path(request["folder"])
    folder.mkdir(exist_ok=True)
    everything = _store(encoder, Path(request["data"]), folder / "examples.jsonl", recipe, send)
    if request["eval_data"]:
        others = _store(encoder, Path(request["eval_data"]), folder / "held-out-examples.jsonl", recipe, send)
        training, held_out = everything.stream(range(len(everything))), others.stream(range(len(others)))
    else:
        training, held_out = map(everything.stream, _split(len(everything), recipe))
    write_rows(folder / TRAINING, training)
    write_rows(folder / HELD_OUT, held_out)
    for scratch in folder.glob("*.scratch*"):
        scratch.unlink()
    if encoder.used_plain_template:
        system.write_file(folder / CHAT_TEMPLATE, encoder.tokenizer.chat_template.encode())


def _store(encoder: "Encoder", source: Path, copy: Path, recipe: Recipe, send: jobs.Send) -> RowFile:
    """Keep the examples as read, and their tokens in a scratch file."""

    def rows() -> Iterator[Row]:
        with system.replacing(copy) as file:
            for example in _learnable(encoder, source, recipe, send):
                row = Row(example.pop("input_ids"), example.pop("labels"))
                file.write(json.dumps(example, ensure_ascii=False).encode() + b"\n")
                yield row

    scratch = copy.with_suffix(".scratch.tokens")
    write_rows(scratch, rows())
    return RowFile(scratch)


def _learnable(encoder: "Encoder", source: Path, recipe: Recipe, send: jobs.Send) -> Iterator[Example]:
    num_kept, skipped, encoder.num_cut = 0, [], 0
    for place, example in read_examples(source):
        for encoded in encoder.encode(place, example):
            if any(label != IGNORED for label in encoded["labels"]):
                num_kept += 1
                yield encoded
            else:
                skipped.append(place.removeprefix(f"{source.name}, "))
    if not num_kept and encoder.num_cut:
        raise InputError(
            f"Nothing in {source.name} is left to learn: every prompt fills max_length ({recipe.max_length} tokens) "
            "before its answer begins. Raise max_length, or shorten the prompts."
        )
    if not num_kept:
        raise InputError(f"There is nothing to learn in {source.name}: it has no answers or text. Add some.")
    if encoder.num_cut:
        text = f"{source.name}: {counted(encoder.num_cut, 'chat')} ran past max_length ({recipe.max_length} tokens)"
        send({"warning": f"{text}, and the rest of each is not learned. Raise max_length to keep it."})
    if skipped:
        places = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        text = f"{source.name}: skipped {counted(len(skipped), 'example')} with nothing to learn ({places})."
        send({"warning": f"{text} The answer is empty, or begins after max_length."})


def _split(count: int, recipe: Recipe) -> tuple[list[int], list[int]]:
    """Which rows train and which are held out."""
    if recipe.eval_fraction is None:
        num_held_out = min(int(count * _AUTO_HELD_OUT_SHARE), _AUTO_HELD_OUT_MOST)
    else:
        num_held_out = min(math.ceil(count * recipe.eval_fraction - 1e-9), count - 1)
    order = np.random.RandomState(recipe.seed).permutation(count).tolist()
    return sorted(order[num_held_out:]), sorted(order[:num_held_out])


if __name__ == "__main__":
    jobs.serve(_job)
