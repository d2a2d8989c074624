"""Reads a GGUF's header. The gguf package's own reader needs gigabytes of memory for a large vocabulary."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from gguf import GGUFValueType as ValueType

_FORMATS = {
    ValueType.UINT8: "B", ValueType.INT8: "b", ValueType.UINT16: "H", ValueType.INT16: "h", ValueType.UINT32: "I",
    ValueType.INT32: "i", ValueType.UINT64: "Q", ValueType.INT64: "q", ValueType.FLOAT32: "f", ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}  # fmt: skip


class BrokenFile(Exception):
    """Raised for a GGUF that llama.cpp would not load. The message says why, and includes no path."""


@dataclass(frozen=True)
class Entry:
    """One tensor's place in the file."""

    path: Path
    offset: int
    kind: Any
    shape: tuple[int, ...]  # Outermost first, as torch has it.

    @property
    def num_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]  # An array of strings is given as its length.
    tensors: dict[str, Entry]

    @classmethod
    def of(cls, path: Path) -> "Header":
        try:
            with path.open("rb") as file:
                magic, _, num_tensors, num_values = _numbers(file, "IIQQ")
                if magic != gguf.GGUF_MAGIC:
                    raise BrokenFile("it does not begin as a GGUF does")
                values = {_string(file): _value(file, *_numbers(file, "I")) for _ in range(num_values)}
                places = {_string(file): _place(file) for _ in range(num_tensors)}
                start = file.tell() + -file.tell() % values.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        except (struct.error, KeyError, ValueError):
            raise BrokenFile("its header is damaged") from None
        tensors = {name: Entry(path, start + offset, kind, shape) for name, (offset, kind, shape) in places.items()}
        if max((each.offset + each.num_bytes for each in tensors.values()), default=0) > path.stat().st_size:
            raise BrokenFile("it is shorter than its header says")
        return cls(values, tensors)

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `<architecture>.<key>`. Pass as `default` what llama.cpp assumes when it is absent."""
        return self.values.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        if self.get(key) is None:
            raise BrokenFile(f"its header lacks {key}")
        return self.get(key)

    def entry(self, name: str) -> Entry:
        if name not in self.tensors:
            raise BrokenFile(f"it lacks the tensor {name}")
        return self.tensors[name]


def _numbers(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _string(file: BinaryIO) -> str:
    return file.read(*_numbers(file, "Q")).decode()


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == ValueType.STRING:
        return _string(file)
    if kind != ValueType.ARRAY:
        return _numbers(file, _FORMATS[kind])[0]
    kind, count = _numbers(file, "IQ")
    if kind != ValueType.STRING:
        return list(_numbers(file, f"{count}{_FORMATS[kind]}"))
    for _ in range(count):
        file.seek(_numbers(file, "Q")[0], os.SEEK_CUR)
    return count


def _place(file: BinaryIO) -> tuple[int, Any, tuple[int, ...]]:
    *sizes, kind, offset = _numbers(file, f"{_numbers(file, 'I')[0]}QIQ")
    return offset, gguf.GGMLQuantizationType(kind), tuple(reversed(sizes))
