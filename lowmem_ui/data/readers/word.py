"""The paragraphs and tables of a Word document, in order and with its tracked changes accepted."""

import re
import zipfile
from collections.abc import Mapping
from typing import IO

from lxml import etree

from lowmem_ui.data.readers import archives
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.prose import PARAGRAPH, Prose
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_OLD_OR_LOCKED = b"\xd0\xcf\x11\xe0"  # Both a .doc and a document with a password begin so.
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# A fallback repeats a text box for older programs, and "rt" is a pronunciation aid.
_DROPPED = {"Fallback", "del", "moveFrom", "tabs", "rt", "rPrChange", "pPrChange", "oMath"}
_LEFT_OUT = {
    **dict.fromkeys(["pic", "imagedata", "chart", "relIds"], "Pictures"),
    **dict.fromkeys(["footnoteReference", "endnoteReference"], "Footnotes and endnotes"),
    **dict.fromkeys(["object", "altChunk"], "Embedded documents"),
    "commentReference": "Comments",
    "numPr": "The automatic numbers and bullets of lists",
    "oMath": "Equations",
    "sym": "Characters from symbol fonts",
    "del": "Tracked deletions",
}
_HEADER, _WORDS = re.compile(r"word/(header|footer)\d*\.xml"), re.compile(rb"<\w+:t[ >]")


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    if stream.read(4) == _OLD_OR_LOCKED:
        raise InputError(
            f"{file.name} has a password, or is an old .doc. Save it from Word as .docx, with no password."
        )
    body = _Body(Prose(file.name))
    try:
        archive = archives.open_within_limit(file.name, stream)
        content = archives.read_member(file.name, archive, _main_part(file.name, archive))
        text = etree.fromstring(content, etree.XMLParser(target=body, resolve_entities=False))
        headers = filter(_HEADER.fullmatch, archive.namelist())
        if any(_WORDS.search(archives.read_member(file.name, archive, member)) for member in headers):
            body.left_out.add("Headers and footers")
    except InputError:
        raise
    except (*archives.DAMAGE, etree.LxmlError):
        raise InputError(f"{file.name} is damaged, or is not a Word document. Save it again as .docx.") from None
    file.description = "a Word document"
    file.leave_out(body.left_out)
    if text:
        yield "the text", text
    else:
        file.findings.skip(file.name, "the document has no text; pictures of text need text recognition (OCR) first")


def unpacked_bytes(stream: IO[bytes]) -> int:
    return archives.bytes_of(stream, (".xml",))


def _main_part(name: str, archive: zipfile.ZipFile) -> str:
    """Return the name of the member that holds the body, which is not the same from every program."""
    links = etree.fromstring(
        archives.read_member(name, archive, "_rels/.rels"), etree.XMLParser(resolve_entities=False)
    )
    targets = {link.get("Type", "").rpartition("/")[2]: link.get("Target", "") for link in links}
    return str(targets["officeDocument"]).lstrip("/")


class _Body:
    """A target for lxml's parser. Tags go by their local names, which the strict and the usual format share."""

    def __init__(self, prose: Prose) -> None:
        self.left_out: set[str] = set()
        self._prose = prose
        self._open: list[tuple[str, int]] = []  # The name of each open element, and the position at which it began.
        self._dropped_from: int | None = None  # The depth of the outermost open element that is dropped.

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        name = tag.rpartition("}")[2]
        if not self._open and name != "document":
            raise ValueError("A workbook or a presentation has another root.")
        self._open.append((name, self._prose.position))
        if self._dropped_from is not None:
            return
        if name in _LEFT_OUT:
            self.left_out.add(_LEFT_OUT[name])
        if name in _DROPPED:
            self._dropped_from = len(self._open)
        elif name in _CHARACTERS:
            self._prose.add(_CHARACTERS[name], keeps_spaces=True)
        elif name in ("p", "tbl"):
            self._prose.mark(PARAGRAPH)
        elif name == "vanish" and self._is_in_a_run() and {"0", "false", "off"}.isdisjoint(attributes.values()):
            self._dropped_from = len(self._open) - 2
            self.left_out.add("Hidden words")

    def data(self, text: str) -> None:
        if self._dropped_from is None and self._open[-1][0] == "t":
            self._prose.add(text.replace("\n", " "), keeps_spaces=True)

    def end(self, tag: str) -> None:
        name, position = self._open.pop()
        if self._dropped_from is not None:
            self._dropped_from = self._dropped_from if len(self._open) >= self._dropped_from else None
        elif name == "tc":
            self._prose.end_cell(position)
        elif name == "tr":
            self._prose.end_row(position)
        elif name in ("p", "tbl"):
            self._prose.mark(PARAGRAPH)

    def close(self) -> str:
        return self._prose.text()

    def _is_in_a_run(self) -> bool:
        return [name for name, _ in self._open[-3:-1]] == ["r", "rPr"]
