"""Finds the running heads, running feet and page numbers among the lines of printed pages."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from lowmem_ui.data.readers.paragraphs import Line, usual_size, usual_spacing

_Place = tuple[int, int]  # Roughly how far down the page a row is, and its size.
_MOST_ROWS = 3  # A head or a foot has at most this many rows.
_MOST_CHARACTERS = 300
_NUMBER = re.compile(r"\d{1,6}")
_ROMAN = "(?=[ivxl])(xl|l?x{0,3})(ix|iv|v?i{0,3})"
_COUNT = rf"\d{{1,4}}( ?(/|of|von|de|sur) ?\d+)?|{_ROMAN}"
_PAGE_NUMBER = re.compile(rf"[-\u2013—~•|(\[ ]*(?i:(page|p\.|seite|página|pagina) ?)?({_COUNT})[-\u2013—~•|)\]. ]*")


class _Row(NamedTuple):
    """The lines that share a baseline near the top or the bottom of a page."""

    page: int
    lines: list[Line]
    is_set_apart: bool  # Whether there is a wider gap than usual between it and the next row inwards.

    @property
    def text(self) -> str:
        return " ".join(line.text for line in sorted(self.lines, key=lambda line: line.left))

    @property
    def place(self) -> _Place:
        return round(self.lines[0].baseline / 4), round(self.lines[0].size)


def without_furniture(pages: list[list[Line]]) -> list[list[Line]]:
    """Return the pages without their heads, feet and numbers."""
    size, spacing = usual_size(pages), usual_spacing(pages)
    furniture: dict[int, set[Line]] = defaultdict(set)
    for is_top in (True, False):
        edges = [_edge(number, lines, is_top, spacing) for number, lines in enumerate(pages) if lines]
        for row in _running(edges, size):
            furniture[row.page].update(row.lines)
    return [[line for line in lines if line not in furniture[number]] for number, lines in enumerate(pages)]


def _edge(page: int, lines: list[Line], is_top: bool, spacing: float) -> list[_Row]:
    """Return a page's outermost rows at the top or at the bottom, from the outside inwards."""
    groups: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.baseline, reverse=not is_top):
        if groups and abs(line.baseline - groups[-1][0].baseline) < line.size / 2:
            groups[-1].append(line)
        else:
            groups.append([line])
    return [
        _Row(page, group, not inner or abs(inner[0].baseline - group[0].baseline) > 1.4 * spacing * group[0].size)
        for group, inner in zip(groups[: _MOST_ROWS + 1], [*groups[1:], []], strict=False)
    ]


def _running(edges: list[list[_Row]], body_size: float) -> Iterator[_Row]:
    """Yield the rows that are furniture: they come again on other pages, and nothing of the body is outside them."""
    counts: Counter[Hashable] = Counter()
    for rows in edges:
        counts.update({key for row in rows for place in (row.place, None) for key in _keys(row, place)})
    most_pages = max(len(edges) / 2, 1)

    def count(row: _Row, place: _Place | None) -> int:
        """Count the pages that have the like of a row, at that place or, with None, anywhere near the edge."""
        return max(counts[key] for key in _keys(row, place))

    def repeats(row: _Row, is_outermost: bool) -> bool:
        if row.lines[0].size > 1.15 * body_size:  # A heading that stays for a few slides, or counts them, is no head.
            return counts[row.text[:_MOST_CHARACTERS], None] > max(most_pages, 2)
        is_number = bool(_PAGE_NUMBER.fullmatch(row.text)) and row.is_set_apart
        if is_outermost and (is_number or count(row, row.place) >= 3):
            return True
        return count(row, None) > max(len(edges) / 4, 1)

    # A short chapter's head may never repeat, but it stands where the other heads do.
    outermost = [rows[0] for rows in edges if rows[0].is_set_apart]
    heads = Counter(row.place for row in outermost if repeats(row, True))
    all_there = Counter(row.place for rows in edges for row in rows[:1])
    places = {place for place, count in heads.items() if count >= 3 and count > all_there[place] / 2}
    for rows in edges:
        body = (n for n, row in enumerate(rows) if not (repeats(row, n == 0) or row.place in places))
        depth = next(body, len(rows))
        if ends := [n + 1 for n, row in enumerate(rows[: min(depth, _MOST_ROWS)]) if row.is_set_apart]:
            yield from rows[: ends[-1]]
        elif depth == 1 and count(rows[0], rows[0].place) > most_pages:
            yield rows[0]


def _keys(row: _Row, place: _Place | None) -> Iterator[Hashable]:
    """Yield what a row has in common with its like on other pages: its words, and a number that counts the pages."""
    text = row.text[:_MOST_CHARACTERS]
    yield text, place
    for found in _NUMBER.finditer(text):
        offset = int(found[0]) - row.page
        yield text[: found.start()], offset, text[found.end() :], place
        if place and row.is_set_apart and (found.start() == 0 or found.end() == len(text)):
            yield offset, place  # The words beside a page number may change with each section.
