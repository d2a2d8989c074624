"""A file is counted and measured by what it holds, whatever it states about itself."""

import io
import zipfile
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest

from lowmem_ui import api
from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers import parquet, workbooks
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.settings.schema import Recipe
from tests.support.documents import docx, epub, paragraph, xlsx, zipped

FAR_CELL = '<row r="1048576"><c r="XFD1048576" s="0"/></row>'


def pairs(count):
    return [("question", "answer"), *((f"Why {number}?", number) for number in range(count))]


def parquet_of(column, **options):
    table = pyarrow.table({"text": column})
    pyarrow.parquet.write_table(table, content := io.BytesIO(), compression="zstd", **options)
    return content.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content)
        return DataFile(tmp_path / name, name, Recipe(), Findings())

    return saved


@pytest.mark.parametrize("stated", ["A1:B6", "A1:A1", None, "A1:XFD1048576"])
def test_a_sheet_is_read_and_counted_whatever_size_it_states(stated, saved):
    formatted = "".join(f'<row r="{number}"><c r="A{number}" s="0"/></row>' for number in range(500, 900))
    file = saved("a.xlsx", xlsx(pairs(400), stated, formatted))
    rows = file.rows()
    assert len(list(islice(rows, 100))) == 100
    assert file.share_read() == 0.25
    assert list(rows)[299:] == [("row 401", {"question": "Why 399?", "answer": "399"})]


def test_empty_cells_far_from_the_table_are_never_filled_in():
    sheet = workbooks.open_sheet("a", io.BytesIO(xlsx(pairs(1), "A1:XFD1048576", FAR_CELL)), None, (), Findings())
    assert list(islice(workbooks.sheet_cells("a", sheet), 3)) == [(1, ["question", "answer"]), (2, ["Why 0?", "0"])]


def test_a_note_beside_a_late_row_of_a_sheet_is_a_column_of_its_own(saved):
    *_, (_, last) = saved("a.xlsx", xlsx([*pairs(250), ("Why?", "So.", None, "Check")])).rows()
    assert last == {"question": "Why?", "answer": "So.", "(column 4)": "Check"}


def test_a_sheet_that_is_damaged_far_down_is_refused(saved):
    with pytest.raises(api.InputError, match="is damaged"):
        list(saved("a.xlsx", xlsx(pairs(900), "A1:B901", "<row>")).rows())


TEXT = "sand " * 2000
REPEATS = {
    "in a dictionary": parquet_of([TEXT] * 300),
    "in one list": parquet_of([[{"content": TEXT}] * 300]),
    "as prefixes": parquet_of([TEXT] * 300, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
    "in many groups": parquet_of([TEXT] * 300, row_group_size=10),
    "of a number": parquet_of([7] * 375_000),
    "of a fixed size": parquet_of(pyarrow.array([TEXT.encode()] * 300, pyarrow.binary(len(TEXT)))),
}


@pytest.mark.parametrize("batch_bytes", [2**25, 100], ids=["small", "large"])
@pytest.mark.parametrize("kind", REPEATS)
def test_repeats_in_parquet_count_towards_the_limit(kind, batch_bytes, saved, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", batch_bytes)
    file = saved("a.parquet", REPEATS[kind])
    assert file.unpacked_bytes == pytest.approx(3e6, rel=0.01)
    monkeypatch.setattr(limits, "FILE_BYTES", 2 * 10**6)
    with pytest.raises(api.InputError, match="the limit is 2 MB"):
        next(file.rows())


def test_the_size_of_a_packed_document_is_that_of_its_text_and_not_of_its_pictures(saved):
    with zipfile.ZipFile(io.BytesIO(epub([TEXT * 10]))) as book:
        illustrated = zipped({name: book.read(name) for name in book.namelist()} | {"cover.png": bytes(10**6)})
    for name, content in {"a.epub": illustrated, "a.docx": docx(paragraph(TEXT * 10))}.items():
        assert saved(name, content).unpacked_bytes == pytest.approx(100_000, rel=0.01)
    assert saved("damaged.epub", b"sand").unpacked_bytes == 4


def test_a_book_is_read_a_chapter_at_a_time_and_measured_by_their_sizes(saved):
    file = saved("a.epub", epub([TEXT, TEXT * 8, TEXT]))
    shares = [file.share_read() for _ in file.rows()]
    assert shares == pytest.approx([0.1, 0.9, 1], abs=0.01)
