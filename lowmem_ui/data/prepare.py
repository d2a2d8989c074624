"""The job that reads data: to list its examples or its columns, to preview it, or to store it in a run's folder."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lowmem_ui import jobs, system
from lowmem_ui.data.pipeline import Pipeline, split
from lowmem_ui.data.preview import Preview, Tally
from lowmem_ui.data.requests import COLUMNS, EXAMPLES, SPEAKERS, SURVEY, DataRequest, Survey
from lowmem_ui.data.shapes.examples import Example, Examples, sides_of
from lowmem_ui.data.tokens import sample_prompts
from lowmem_ui.data.tokens.rows import HELD_OUT, TRAINING, Row, RowFile, write_rows
from lowmem_ui.errors import InputError
from lowmem_ui.protocol import Notice, Result
from lowmem_ui.settings.schema import Recipe

_WHOLE_PREVIEW_BYTES = 3_000_000  # Above this, a preview reads only the beginning.
_PREVIEW_CHARACTERS = 300_000
_SAMPLE_CANDIDATES = 32


def _opened(request: DataRequest) -> tuple[Pipeline, Examples]:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it, for 250 MB.
    pipeline = Pipeline(request.base, request.recipe)
    return pipeline, pipeline.reader(request.files)


def _columns(request: DataRequest, send: jobs.Send[list[str]]) -> None:
    _, reader = _opened(request)
    with contextlib.suppress(InputError):
        list(itertools.islice(reader, 100))
    send(Result(list(reader.columns)))


def _speakers(request: DataRequest, send: jobs.Send[dict[str, int]]) -> None:
    _, reader = _opened(request)
    for file in reader.files:
        with contextlib.suppress(InputError):
            next(file.rows(), None)
    send(Result(dict(reader.speakers().most_common())))


def _examples(request: DataRequest, send: jobs.Send[Example]) -> None:
    pipeline, reader = _opened(request)
    for _, example in pipeline.examples(reader):
        send(Result(example))
    for warning in pipeline.findings.warnings() + reader.warnings():
        send(Notice(warning))


def _survey(request: DataRequest, send: jobs.Send[Survey]) -> None:
    (pipeline, reader), recipe, folder = _opened(request), request.recipe, request.store_in
    others = pipeline.reader(request.eval_files) if request.eval_files else None
    tally, scale = _take(pipeline, reader, folder and folder / "examples.jsonl")
    if others:
        judged, _ = _take(pipeline, others, folder and folder / "held-out-examples.jsonl")
        training, held_out = list(range(len(tally.places))), list(range(len(judged.places)))
    else:
        judged, (training, held_out) = tally, split(len(tally.places), recipe)
    trained_on = {tally.identities[number] for number in training}
    for number in held_out:
        if judged.identities[number] in trained_on:
            sentence = "Training also has {}, so the held-out loss will look better than it is."
            pipeline.findings.add(sentence, judged.places[number], "held-out example")
    lengths = np.reshape(tally.lengths, (len(tally.places), -1))
    if folder:
        everything = RowFile(_scratch(folder / "examples.jsonl"), lengths.shape[1])
        source = RowFile(_scratch(folder / "held-out-examples.jsonl"), lengths.shape[1]) if others else everything
        write_rows(folder / TRAINING, everything.stream(training))
        write_rows(folder / HELD_OUT, source.stream(held_out))
        shown = (source, "held-out-examples.jsonl" if others else "examples.jsonl", held_out)
        _store_prompts(pipeline, recipe, folder, *(shown if held_out else (everything, "examples.jsonl", training)))
        for scratch in folder.glob("*.scratch*"):
            system.remove_file(scratch)
        for name, content in pipeline.companions().items():
            system.write_file(folder / name, content)

    encoder, total = pipeline.encoder, round(len(tally.places) * scale)
    preview: Preview = {
        "files": [{"name": file.name, "read_as": file.description} for file in reader.files if file.description],
        "columns": reader.used_columns(),
        "method": pipeline.method or recipe.objective.name,
        "examples": tally.shown,
        "is_estimate": scale != 1,
        "num_examples": total,
        "num_held_out": len(held_out if others or scale == 1 else split(total, recipe)[1]),
        "num_tokens": round(sum(tally.lengths) * scale) if encoder else None,
        "num_learned": round(tally.num_learned * scale) if encoder else None,
        "max_length": encoder.max_length if encoder else None,
        "histogram": tally.histogram(scale),
        "warnings": pipeline.findings.warnings() + reader.warnings(),
    }
    longest = max(itertools.chain(tally.lengths, judged.lengths))
    survey: Survey = {
        "preview": preview,
        "lengths": lengths[training].tolist(),
        "num_training": total - (0 if others else preview["num_held_out"]),
        "longest": encoder.max_length if encoder and scale != 1 else longest,
        "shared_prefix": len(tally.opening or []),
        "has_chats": pipeline.has_chats,
        "gguf_obstacle": None,
    }
    if encoder:
        from lowmem_ui.models.gguf.vocabulary import gguf_obstacle

        survey["gguf_obstacle"] = gguf_obstacle(encoder.tokenizer)
    send(Result(survey))


def _store_prompts(
    pipeline: Pipeline, recipe: Recipe, folder: Path, rows: RowFile, copy_name: str, numbers: list[int]
) -> None:
    assert pipeline.encoder
    prompts = sample_prompts.typed_prompts(
        pipeline.encoder, recipe, pipeline.shared_system_prompt, are_chats=pipeline.has_chats
    )
    if recipe.samples and not prompts:
        numbers = numbers[:: len(numbers) // _SAMPLE_CANDIDATES + 1]
        with (folder / copy_name).open("rb") as file:
            chats = [json.loads(line).get("messages", []) for number, line in enumerate(file) if number in numbers]
        questions = map(sample_prompts.first_question, chats)
        firsts = list(rows.stream(numbers))[:: rows.rows_each]
        prompts = sample_prompts.prompts_of(pipeline.encoder, zip(firsts, questions, strict=True), recipe.samples)
    if prompts:
        sample_prompts.store(folder, pipeline.encoder, prompts)


def _take(pipeline: Pipeline, reader: Examples, copy: Path | None) -> tuple[Tally, float]:
    """Count the examples, and store them if `copy` is given. Return the tally and a factor to scale it up by.

    The factor is 1 unless only the beginning of large data was read.
    """
    tally, read_before = pipeline.tally(), pipeline.characters_read

    def examples() -> Iterator[Example]:
        for place, example in pipeline.examples(reader):
            tally.add(place, example)
            yield example

    if copy:
        copy.parent.mkdir(exist_ok=True)
        write_rows(_scratch(copy), _copying(examples(), copy))
        return tally, 1
    is_large = sum(file.num_bytes for file in reader.files) > _WHOLE_PREVIEW_BYTES
    for _ in examples():
        if is_large and tally.num_characters + 50 * len(tally.places) > _PREVIEW_CHARACTERS:
            waiting = (pipeline.characters_read - read_before) / max(tally.num_characters, 1)
            return tally, max(waiting, 1) / reader.share_read()
    return tally, 1


def _copying(examples: Iterator[Example], copy: Path) -> Iterator[Row]:
    with system.replacing(copy) as file:
        for example in examples:
            rows = [Row(side.pop("input_ids"), side.pop("labels")) for side in sides_of(example)]
            file.write(json.dumps(example, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            yield from rows


def _scratch(copy: Path) -> Path:
    return copy.with_suffix(".scratch.tokens")


if __name__ == "__main__":
    jobs.serve(
        SURVEY.handler(_survey), EXAMPLES.handler(_examples), COLUMNS.handler(_columns), SPEAKERS.handler(_speakers)
    )
