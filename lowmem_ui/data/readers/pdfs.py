"""The text of a PDF. PDFium gives its lines, `page_furniture` removes what repeats, and `paragraphs` joins the rest."""

import contextlib
import ctypes
import math
import mmap
import re
import unicodedata
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pypdfium2
from pypdfium2 import raw

from lowmem_ui.data import limits
from lowmem_ui.data.readers import page_furniture, paragraphs
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.paragraphs import Line
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

# PDFium puts \x02 for both a hyphen at the end of a line and the line break after it.
_LINE = re.compile(r"[^\s\x02](?:[^\r\n\x02]*[^\s\x02])?\x02?")
_NO_LETTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_STREAM, _PICTURE = re.compile(rb">>\s{0,9}stream\r?\n"), re.compile(rb"/Subtype\s*/Image")
_ANNOTATIONS = {
    **dict.fromkeys([raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_FREETEXT], "Comments"),
    raw.FPDF_ANNOT_WIDGET: "Form fields",
}
_OCR = "Run it through text recognition (OCR), for example with OCRmyPDF, and give the result."


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    _require_unpacked_size(file, stream)
    pages, left_out = _pages(file, stream)
    _remove_unreadable(file, pages)
    bodies = page_furniture.without_furniture(pages)
    # If nothing else is left, the lines are a scanner's stamp where there are pictures, and otherwise the text itself.
    if bodies != pages and (any(bodies) or "Pictures" in left_out):
        pages, left_out = bodies, left_out | {"Running heads, feet and page numbers"}
    if not any(pages):
        raise InputError(f"{file.name} is a scan, or has only pictures: its pages hold no text. {_OCR}")
    for number in (number for number, lines in enumerate(pages, 1) if not lines):
        sentence = "There is no text on {}. A page that is a scan needs text recognition (OCR) first."
        file.findings.add(sentence, f"{file.name}, page {number}", "page")
    file.description = "a PDF"
    file.leave_out(left_out)
    yield "the text", paragraphs.text_of(pages)


def _require_unpacked_size(file: DataFile, stream: IO[bytes]) -> None:
    """Measure the compressed streams, since PDFium unpacks each one whole. It never unpacks a picture for the text."""
    if not file.num_bytes:
        return
    total = 0
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for found in _STREAM.finditer(content):
            if _PICTURE.search(content[max(found.start() - 1000, 0) : found.start()].rpartition(b" obj")[2]):
                continue
            unpacker, position, size = zlib.decompressobj(), found.end(), 0
            with contextlib.suppress(zlib.error):  # It is packed in another way, or not at all.
                while not unpacker.eof and position < len(content):
                    size += len(unpacker.decompress(content[position : position + 4096]))
                    position += 4096
                    limits.require_part_size(f"{file.name}, as far as it was unpacked,", size)
            limits.require_size(f"{file.name}, as far as it was unpacked,", total := total + size)


def _pages(file: DataFile, stream: IO[bytes]) -> tuple[list[list[Line]], set[str]]:
    """Return the lines of each page, and the other kinds of content that the pages have."""
    pages, kinds, num_characters = [], set[str](), 0
    try:
        with contextlib.closing(pypdfium2.PdfDocument(stream)) as document:
            for page in document:
                with contextlib.closing(page):
                    text = page.get_textpage()
                    limits.require_text_length(file.name, num_characters := num_characters + text.count_chars())
                    pages.append(list(_lines(text)))
                    kinds |= _annotation_kinds(page)
                    if "Pictures" not in kinds and next(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), None):
                        kinds.add("Pictures")
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError(f"{file.name} is encrypted. Open it with its password, and save a copy without.") from None
        raise InputError(f"{file.name} is damaged, or is not a PDF. Download or save it again.") from None
    return pages, kinds


def _lines(text: Any) -> Iterator[Line]:
    for found in _LINE.finditer(characters := _characters(text)):
        first, last = found.start(), found.end() - 1
        words = found[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\x02", "-")
        # Sizes are taken inside the line, where neither a large initial nor a footnote's mark is likely.
        probes = [first + (last - first) * quarter // 4 for quarter in (1, 2, 3)]
        probes = [index - (characters[index] == " ") for index in probes]
        size, baseline, angle = sorted(_measures(text, index) for index in probes)[1]
        boxes = text.get_charbox(first, loose=True), text.get_charbox(last, loose=True)
        along = [x * math.cos(angle) + y * math.sin(angle) for box in boxes for x, y in (box[:2], box[2:])]
        yield Line(" ".join(words.translate(_LIGATURES).split()), min(along), max(along), baseline, size)


def _characters(text: Any) -> str:
    """Return a page's text, with each character at the index by which PDFium knows its place."""
    whole: str = text.get_text_range()
    if len(whole) == text.count_chars():
        return whole.replace("\ufffe", "\x02")
    codes = (raw.FPDFText_GetUnicode(text.raw, index) for index in range(text.count_chars()))  # This is slower.
    return "".join(chr(code) if code <= 0x10FFFF else "\ufffd" for code in codes)


def _measures(text: Any, index: int) -> tuple[float, float, float]:
    """Return a character's size, how far down its baseline is, and the angle at which it is turned on the page."""
    matrix, x, y = raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetMatrix(text.raw, index, matrix)
    raw.FPDFText_GetCharOrigin(text.raw, index, x, y)
    angle = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) * math.pi / 2
    size = abs(raw.FPDFText_GetFontSize(text.raw, index)) * math.hypot(matrix.c, matrix.d)
    return max(round(size, 1), 1), x.value * math.sin(angle) - y.value * math.cos(angle), angle


def _annotation_kinds(page: Any) -> set[str]:
    subtypes = set()
    for number in range(raw.FPDFPage_GetAnnotCount(page.raw)):
        annotation = raw.FPDFPage_GetAnnot(page.raw, number)
        subtypes.add(raw.FPDFAnnot_GetSubtype(annotation))
        raw.FPDFPage_CloseAnnot(annotation)
    return {kind for subtype, kind in _ANNOTATIONS.items() if subtype in subtypes}


def _remove_unreadable(file: DataFile, pages: list[list[Line]]) -> None:
    """Remove characters whose font does not say which letters they are, and refuse a file that has many."""
    whole = "".join(line.text for lines in pages for line in lines)
    if len(_NO_LETTER.findall(whole)) > len(whole) / 4:
        raise InputError(f"The fonts of {file.name} do not say which letters they draw, so it cannot be read. {_OCR}")
    for number, lines in enumerate(pages, 1):
        if any(_NO_LETTER.search(line.text) for line in lines):
            sentence = "Symbols that their font gives no letter for, such as bullets, are left out of {}."
            file.findings.add(sentence, f"{file.name}, page {number}", "page")
            cleaned = (line._replace(text=_NO_LETTER.sub("", line.text).strip()) for line in lines)
            lines[:] = [line for line in cleaned if line.text]
