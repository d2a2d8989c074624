"""The text of an EPUB, chapter by chapter in reading order."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from bs4 import BeautifulSoup, XMLParsedAsHTMLWarning
from fast_ebook import epub

from lowmem_ui.data import limits
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_BLOCKS = "p, div, h1, h2, h3, h4, h5, h6, li, dt, dd, tr, blockquote, pre, section, figcaption, hr"
# Elements to drop, such as the table of contents, page numbers, footnote marks and pronunciation aids.
_NOT_TEXT = (
    r"head, script, style, svg, nav, rt, rp, [epub\:type~=pagebreak], [epub\:type~=noteref], "
    ".pagenum, [role=doc-pagebreak], [role=doc-noteref]"
)
_PARAGRAPH, _LINE = "\u2029", "\u2028"


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    chapters = _chapters(file.name, file.path)
    file.description = "an EPUB book"
    yield from file.counting(iter(chapters), len(chapters))


def _chapters(name: str, path: Path) -> list[tuple[str, str]]:
    try:
        with zipfile.ZipFile(path) as archive:
            limits.require_size(f"{name}, unpacked,", sum(each.file_size for each in archive.infolist()))
            locks = archive.read("META-INF/encryption.xml") if "META-INF/encryption.xml" in archive.namelist() else b""
            book = epub.read_epub(path, options={"lazy": True})
            items = (book.get_item_with_id(identifier) for identifier, is_linear in book.get_spine() if is_linear)
            links = [unquote(item.get_name()) for item in items if item and "html" in item.get_media_type()]
            pages = [(link, archive.read(_member(name, archive, link))) for link in links]
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError, RuntimeError):
        raise InputError(f"{name} is damaged, or is not an EPUB. Download or convert it again.") from None
    if any(page in unquote(locks.decode(errors="replace")) for page, _ in pages):
        raise InputError(f"{name} is copy-protected, so its text cannot be read. Give a book that has no DRM.")
    return [(f"chapter {page}", text) for page, content in pages if (text := _text_of(content))]


def _member(name: str, archive: zipfile.ZipFile, link: str) -> str:
    """Return the name of the archive member that a chapter's link points to.

    fast-ebook's own look-up takes a link's %20 literally, and then gives an empty chapter with no error.
    """
    ending = "/" + re.sub(r"^(\.\.?/)+", "", link)
    if members := [member for member in archive.namelist() if f"/{member}".endswith(ending)]:
        return min(members, key=len)
    raise InputError(f"{name} is damaged: it lacks its chapter {link}. Download or convert it again.")


def _text_of(content: bytes) -> str:
    with warnings.catch_warnings(action="ignore", category=XMLParsedAsHTMLWarning):
        page = BeautifulSoup(content, "html.parser")
    for tag in page.select(_NOT_TEXT):
        tag.extract()
    for tag in page.select("pre"):
        tag.string = tag.get_text().replace("\n", _LINE)
    for selector, mark in ((_BLOCKS, _PARAGRAPH), ("br", _LINE), ("td, th", " ")):
        for tag in page.select(selector):
            tag.insert_before(mark)
            tag.insert_after("" if tag.name == "br" else mark)
    text = re.sub(r"[ \t\r\n]+", " ", page.get_text().replace("\u00ad", ""))
    paragraphs = ("\n".join(line.strip() for line in each.split(_LINE)).strip() for each in text.split(_PARAGRAPH))
    return "\n\n".join(filter(None, paragraphs))
