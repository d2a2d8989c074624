"""Times the reading of data.

python -m scripts.benchmark_data          previews, prepares and trains on 10 MB and 100 MB of chats
python -m scripts.benchmark_data files    previews each kind of file at two sizes, and files that misstate their size
"""

import io
import json
import os
import random
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from lowmem_ui import api
from lowmem_ui.words import counted
from scripts.benchmark_export import measured
from tests.support import documents

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(path: Path, num_bytes: int) -> None:
    words, generator = Path(api.sample_data()).read_text(encoding="utf-8").split(), random.Random(0)
    with path.open("wb") as file:
        while file.tell() < num_bytes:
            turns = [
                {"role": role, "content": " ".join(generator.choices(words, k=60))} for role in ("user", "assistant")
            ]
            turns[0]["content"] += " Ça va? 🙂"
            file.write(json.dumps({"messages": turns}, ensure_ascii=False).encode() + b"\n")


def paragraphs(count: int) -> list[str]:
    words = [word for word in Path(api.sample_data()).read_text(encoding="utf-8").split() if word.isalpha()]
    generator = random.Random(0)
    return [" ".join(generator.choices(words, k=60)).capitalize() + "." for _ in range(count)]


def repeating_parquet(length: int, num_rows: int) -> bytes:
    column = pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(pyarrow.scalar(0, "int32"), num_rows), ["a" * length])
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False, "row_group_size": num_rows}
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), content := io.BytesIO(), **options)
    return content.getvalue()


def files() -> Iterator[tuple[str, str, bytes]]:
    """Yield a description, a suffix and the content of each file that is timed."""
    for count in (2_000, 20_000):
        texts = paragraphs(count)
        lines = [line for text in texts for line in [*textwrap.wrap(text, 75), ""]]
        pages = [
            documents.printed(["A long book"], 750) + documents.printed([*lines[n : n + 50], "", "", str(n // 50 + 1)])
            for n in range(0, len(lines), 50)
        ]
        markup = "".join(f"<p>{text}</p>" for text in texts)
        yield f"A PDF of {len(pages):,} pages", "pdf", documents.pdf(pages)
        yield f"A DOCX of {count:,} paragraphs", "docx", documents.docx("".join(map(documents.paragraph, texts)))
        yield f"HTML of {count:,} paragraphs", "html", markup.encode()
        yield f"An EPUB chapter of {count:,} paragraphs", "epub", documents.epub([markup])
    megabyte = f"<p>{paragraphs(1)[0][:193]}</p>" * 5_000
    yield "An EPUB that unpacks to one chapter of 200 MB", "epub", documents.epub([megabyte * 200])
    yield "An EPUB that unpacks to 200 chapters of 1 MB", "epub", documents.epub([megabyte] * 200)
    rows = [("question", "answer"), *((f"What is {n}?", text) for n, text in enumerate(paragraphs(30_000)))]
    far_cell = '<row r="1048576"><c r="XFD1048576" s="0"/></row>'
    yield "An xlsx of 20 rows that states A1:B6", "xlsx", documents.xlsx(rows[:21], "A1:B6")
    yield "The same with an empty cell at XFD1048576", "xlsx", documents.xlsx(rows[:21], "A1:XFD1048576", far_cell)
    yield "An xlsx of 30,000 rows that states no size", "xlsx", documents.xlsx(rows)
    yield "Parquet that expands to 3 GB", "parquet", repeating_parquet(10**7, 300)
    yield "Parquet that expands to 10 GB", "parquet", repeating_parquet(10**5, 10**5)


def preview(path: str, result: str) -> None:
    """Write what the preview of a file says. It runs in a process of its own, whose memory is measured."""
    try:
        found = api.preview(path)
        said = "about " * found["is_estimate"] + counted(found["num_examples"], "example")
    except api.InputError as error:
        said = f"refused: {error}"
    Path(result).write_text(said, encoding="utf-8")


def time_files() -> None:
    print("| File | Bytes | Seconds | Peak GB | Result |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWMEM_HOME"], result = scratch, Path(scratch, "result")
        for description, suffix, content in files():
            (path := Path(scratch, f"data.{suffix}")).write_bytes(content)
            seconds, peak = measured(sys.executable, "-m", "scripts.benchmark_data", "preview", path, result)
            said = result.read_text(encoding="utf-8")
            print(f"| {description} | {len(content):,} | {seconds:.1f} | {peak:.2f} | {said} |", flush=True)


def time_chats() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWMEM_HOME"] = scratch
        api.wait(api.train(MODEL, api.sample_data(), max_steps=1))  # Downloads the model and checks its architecture.
        lowmem = [sys.executable, "-m", "lowmem_ui"]
        for megabytes in (10, 100):
            data, run = Path(scratch, f"{megabytes}.jsonl"), Path(scratch, f"run-{megabytes}")
            write_chats(data, megabytes * 10**6)
            preview = measured(*lowmem, "data", data, "--model", MODEL)
            settings = ["--max-steps", 2, "--batch-size", 1, "--eval-fraction", 0, "--ram", "1GB"]
            prepared = measured(*lowmem, "train", "--model", MODEL, "--data", data, "--run", run, "--detach", *settings)
            print(
                f"{megabytes} MB: previewed in {preview[0]:.1f} s; prepared in {prepared[0]:.0f} s and "
                f"{prepared[1]:.2f} GB; the worker's peak is {api.wait(run)['peak_ram_bytes'] / 1e9:.3f} GB",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["preview"]:
        preview(*sys.argv[2:])
    elif sys.argv[1:] == ["files"]:
        time_files()
    else:
        time_chats()
