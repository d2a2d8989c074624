"""What a user should know about their data, gathered as it is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lowmem_ui.words import counted

_PLACES_SHOWN = 8
_MOST_KINDS = 30


class Unusable(Exception):
    """Raised to skip a row that cannot be learned from. The message completes "Skipped ... because"."""


@dataclass
class _Finding:
    count: int = 0
    places: list[str] = field(default_factory=list)


class Findings:
    """Collects warnings about the data, grouping those of one kind with their count and their first few places."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], _Finding] = {}
        self._remarks: dict[str, None] = {}
        self.first_skip: str | None = None
        # These are told of every skipped row (its place, the reason and the row), and of the place of every cut.
        self.on_skip: Callable[[str, str, object], None] = lambda place, reason, row: None
        self.on_cut: Callable[[str], None] = lambda place: None

    def remark(self, text: str) -> None:
        """Add a warning that has no count or place. It is shown once, however often it is added."""
        self._remarks[text] = None

    def add(self, sentence: str, place: str, noun: str = "example") -> None:
        """Count one occurrence of a warning at `place`. The {} in `sentence` stands for how many and where."""
        finding = self._found.setdefault((sentence, noun), _Finding())
        finding.count += 1
        if len(finding.places) <= _PLACES_SHOWN and place not in finding.places:
            finding.places.append(place)

    def skip(self, place: str, reason: str, row: object = None) -> None:
        self.on_skip(place, reason, row)
        self.first_skip = self.first_skip or f"{place}: {reason}"
        sentence = f"Skipped {{}} because {reason}."
        is_new = (sentence, "row") not in self._found
        self.add(
            "Skipped {} for other reasons." if is_new and len(self._found) > _MOST_KINDS else sentence, place, "row"
        )

    def warnings(self) -> list[str]:
        counts = (
            sentence.replace("{}", f"{counted(finding.count, noun)} ({_listed(finding.places)})", 1)
            for (sentence, noun), finding in self._found.items()
        )
        return [*counts, *self._remarks]


def _listed(places: list[str]) -> str:
    """Join the first few places into one phrase, naming a file only once for consecutive places in it."""
    parts, named = [], None
    for file, _, spot in (place.rpartition(", ") for place in places[:_PLACES_SHOWN]):
        parts.append(spot if file == named or not file else f"{file}, {spot}")
        named = file
    return ", ".join(parts + ["..."] * (len(places) > _PLACES_SHOWN))
