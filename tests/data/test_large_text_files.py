"""A large file is read a row at a time, and the share that has been read is a fair basis for an estimate."""

import itertools
import json
import tracemalloc

import pytest

from lowmem_ui import api
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers import encodings, json_outline
from lowmem_ui.data.shapes.examples import Examples
from lowmem_ui.settings.schema import Recipe
from tests.support.examples import assistant, examples_in, user

ROWS = [{"q": f"Größe {number}?", "a": "Mehl " * 20} for number in range(600)]


def saved(folder, content, name="a.json", encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=1)
    (folder / name).write_text(text, encoding=encoding)
    return folder / name


def share_after(path, count, **settings):
    reader = Examples([path], Recipe(**settings), Findings())
    entries = iter(reader)
    assert len(list(itertools.islice(entries, count))) == count
    return reader.files[0].share_read()


@pytest.fixture
def outlined(monkeypatch):
    monkeypatch.setattr(json_outline, "_MOST_HELD_CHARACTERS", 1000)


@pytest.mark.parametrize(
    "content",
    [
        {"version": "é", "data": ROWS, "more": 1},
        {"test": ROWS[::-1], "train": ROWS},
        {"set": {"rows": ROWS}},
        dict(enumerate(ROWS)),
        {name: [row[name] for row in ROWS] for name in "qa"},
        {name: dict(enumerate(row[name] for row in ROWS)) for name in "qa"},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_long_rows_inside_an_object_are_all_read_and_are_counted(content, encoding, outlined, tmp_path):
    path = saved(tmp_path, content, encoding=encoding)
    assert examples_in(path)[0] == [{"messages": [user(row["q"]), assistant(row["a"])]} for row in ROWS]
    assert share_after(path, 60) == pytest.approx(0.1)


def test_one_long_chat_is_read_in_full(outlined, tmp_path):
    chat = {"messages": [user("Hi"), assistant("Hello")] * 600}
    assert examples_in(saved(tmp_path, chat))[0] == [chat]


def test_a_fault_late_in_a_long_list_is_refused_with_its_line(outlined, tmp_path):
    with pytest.raises(api.InputError, match="not valid JSON at line 602"):
        examples_in(saved(tmp_path, '{"data": [\n' + "".join(f"{json.dumps(row)},\n" for row in ROWS) + "{oops}]}"))


def test_a_wrapped_list_is_never_held_whole(tmp_path):
    path = saved(tmp_path, {"data": [{"q": "Größe?", "a": "Mehl " * 1000}] * 4000})
    tracemalloc.start()
    try:
        count = sum(1 for _ in Examples([path], Recipe(), Findings()))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 4000
    assert peak_bytes < path.stat().st_size / 2


def test_a_code_page_is_found_by_letters_far_into_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr(encodings, "_CHUNK_BYTES", 1000)
    text = "Plain words.\n" * 500 + "Переведи на французский язык, пожалуйста; это очень срочно.\n" * 5
    assert examples_in(saved(tmp_path, text, "a.md", "cp1251"))[0] == [{"text": text}]


def test_rows_that_are_read_ahead_do_not_count_as_read(tmp_path):
    table = saved(tmp_path, "q,a\n" + f"Why?,{'Mehl ' * 2000}\n" * 200, "a.csv")
    assert share_after(table, 20) == pytest.approx(0.1, rel=0.1)


def test_a_long_conversation_counts_for_its_length(tmp_path):
    first = f"01/01/2024, 10:00 - Ann: Well?\n01/01/2024, 10:00 - Bo: {'Mehl ' * 200}\n" * 200
    later = [f"{day:02}/02/2024, 10:00 - {name}: Hi\n" for day in range(1, 21) for name in ("Ann", "Bo")]
    assert share_after(saved(tmp_path, first + "".join(later), "a.txt"), 1, speaker="Bo") == pytest.approx(0.5, rel=0.1)
