"""The text of a saved web page."""

from typing import IO

from lowmem_ui.data import limits
from lowmem_ui.data.readers import markup, texts
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    if file.recipe.read_as:  # The markup itself is wanted, as for a model that is to write it.
        yield from texts.read(file, stream)
        return
    limits.require_part_size(file.name, file.num_bytes)
    text, left_out = markup.text_of(file, file.name, stream.read(), is_web_page=True)
    file.description = "a web page"
    file.leave_out(left_out)
    if text:
        yield "the text", text
    else:
        reason = "the page has no text of its own; if a script writes it, copy it from the browser into a .txt file"
        file.findings.skip(file.name, reason)
