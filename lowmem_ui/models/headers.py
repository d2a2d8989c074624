"""The headers of safetensors files: which tensors a model has and where they lie, with no weight read."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from lowmem_ui.errors import InputError

ITEM_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
ITEM_BYTES |= {"F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Span:
    """One tensor's place in a file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_float(self) -> bool:
        """Whether it holds plain numbers of 16 bits or more."""
        return self.dtype in ("F64", "F32", "F16", "BF16")

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.num_bytes)

    def rows(self, start: int, stop: int) -> "Span":
        row_bytes = self.num_bytes // self.shape[0]
        num_rows = min(stop, self.shape[0]) - start
        return replace(self, offset=self.offset + start * row_bytes, shape=(num_rows, *self.shape[1:]))


def read_header(path: Path) -> dict[str, Span]:
    """Return the tensors of one file, in the order in which they are stored."""
    with path.open("rb") as file:
        spans = parse_header(path, file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)))
    if max((span.offset + span.num_bytes for span in spans.values()), default=0) > path.stat().st_size:
        raise _damaged(path)
    return spans


def parse_header(path: Path, text: bytes) -> dict[str, Span]:
    """Parse a safetensors header. `text` is the JSON that follows the eight bytes that give its length."""
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        spans = {
            name: Span(path, 8 + len(text) + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path) from None
    _require_known_types(spans)
    return dict(sorted(spans.items(), key=lambda item: item[1].offset))


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is incomplete or is not a safetensors file. Delete it and download it again.")


def _require_known_types(spans: dict[str, Span]) -> None:
    for name, span in spans.items():
        if span.dtype not in ITEM_BYTES:
            raise InputError(
                f"{span.path.name} stores {name} as {span.dtype}, which cannot be trained. "
                "Choose the model's 16-bit version."
            )
