"""The text of an EPUB, chapter by chapter in reading order."""

import re
import zipfile
from collections import defaultdict
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import unquote

from fast_ebook import epub

from lowmem_ui.data import limits
from lowmem_ui.data.readers import archives, markup
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_LOCKS = "META-INF/encryption.xml"


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    file.description = "an EPUB book"
    try:
        archive = archives.open_within_limit(file.name, stream)
        chapters = _chapters(file, archive)
        total, done = sum(member.file_size for _, member in chapters), 0
        limits.require_size(f"{file.name}, unpacked,", total)  # The reading order can name a chapter many times.
        file.share_read = lambda: done / max(total, 1)
        kinds: set[str] = set()
        for link, member in chapters:
            place = f"{file.name}, chapter {link}"
            content = archives.read_member(place, archive, member.filename)
            text, left_out = markup.text_of(file, place, content, is_web_page=False)
            file.leave_out(left_out - kinds)
            kinds, done = kinds | left_out, done + member.file_size
            if text:
                yield f"chapter {link}", text
    except InputError:
        raise
    except archives.DAMAGE:
        raise InputError(f"{file.name} is damaged, or is not an EPUB. Download or convert it again.") from None


def unpacked_bytes(stream: IO[bytes]) -> int:
    return archives.bytes_of(stream, ("html", ".htm", ".xml"))


def _chapters(file: DataFile, archive: zipfile.ZipFile) -> list[tuple[str, zipfile.ZipInfo]]:
    """Return the link to each chapter, and its member of the archive."""
    by_name = defaultdict(list)
    for member in archive.infolist():
        by_name[PurePosixPath(member.filename).name].append(member)
    book = epub.read_epub(file.path, options={"lazy": True})
    items = (book.get_item_with_id(identifier) for identifier, is_linear in book.get_spine() if is_linear)
    links = [unquote(item.get_name()) for item in items if item and "html" in item.get_media_type()]
    if _LOCKS in archive.namelist():
        locks = unquote(archives.read_member(file.name, archive, _LOCKS).decode(errors="replace"))
        if any(link in locks for link in links):
            raise InputError(f"{file.name} is copy-protected, so its text cannot be read. Give a book that has no DRM.")
    return [(link, _member(file.name, by_name[PurePosixPath(link).name], link)) for link in links]


def _member(name: str, candidates: list[zipfile.ZipInfo], link: str) -> zipfile.ZipInfo:
    """Return the archive member that a chapter's link points to.

    fast-ebook's own look-up takes a link's %20 literally, and then gives an empty chapter with no error.
    """
    ending = "/" + re.sub(r"^(\.\.?/)+", "", link)
    if members := [member for member in candidates if f"/{member.filename}".endswith(ending)]:
        return min(members, key=lambda member: len(member.filename))
    raise InputError(f"{name} is damaged: it lacks its chapter {link}. Download or convert it again.")
