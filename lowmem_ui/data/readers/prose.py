"""Gathers the text of a marked-up document into paragraphs, lines and table rows."""

import re

from lowmem_ui.data import limits

# Marks for what must outlast the folding of white space. They are noncharacters, which Unicode keeps for such uses.
PARAGRAPH, LINE, _CELL, _SPACE, _TAB = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_AS_TYPED = str.maketrans({"\n": LINE, " ": _SPACE, "\t": _TAB})
_FINISHED = str.maketrans({_CELL: " ", _SPACE: " ", _TAB: "\t", "\u00ad": None, "\ufeff": None})
_WHITE_SPACE = re.compile(r"[ \t\r\n\f]+")
_AROUND_A_CELL = f" \t\r\n\u00a0{PARAGRAPH}{LINE}"


class Prose:
    """Text in pieces. A `start` is the `position` at which an element began."""

    def __init__(self, name: str) -> None:
        self._name, self._num_characters = name, 0
        self._pieces: list[str] = []

    @property
    def position(self) -> int:
        return len(self._pieces)

    def add(self, text: str, *, keeps_spaces: bool = False) -> None:
        text = text.translate(_AS_TYPED) if keeps_spaces else _WHITE_SPACE.sub(" ", text)
        self._pieces.append(text)
        self._num_characters += len(text)
        limits.require_text_length(self._name, self._num_characters)

    def mark(self, mark: str) -> None:
        self._pieces.append(mark)

    def take(self, start: int) -> str:
        """Remove and return everything since `start`."""
        text = "".join(self._pieces[start:])
        del self._pieces[start:]
        return text

    def end_cell(self, start: int) -> None:
        self._pieces.append(self.take(start).strip(_AROUND_A_CELL) + _CELL)

    def end_row(self, start: int) -> None:
        """Make a line of the cells, with bars between them. Cells of several paragraphs stay as paragraphs."""
        row = self.take(start).strip(_AROUND_A_CELL).removesuffix(_CELL)
        cells = row.split(_CELL)
        if PARAGRAPH in row:
            self._pieces.append(PARAGRAPH.join(["", *cells, ""]))
        elif any(map(str.strip, cells)):
            self._pieces.append(" | ".join(cells) + LINE)

    def text(self) -> str:
        paragraphs = _WHITE_SPACE.sub(" ", "".join(self._pieces)).split(PARAGRAPH)
        lines = ((line.strip().translate(_FINISHED).rstrip() for line in each.split(LINE)) for each in paragraphs)
        return "\n\n".join(filter(None, ("\n".join(each).strip("\n") for each in lines)))
