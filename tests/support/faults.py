"""Faults, put in from outside the product."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode


class Killed(BaseException):
    """Stands in for a kill: nothing catches it, and once it is raised no file operation succeeds."""


class FileFaults:
    """Counts the operations that change files in `folders`, and fails from the `first` to the `last`."""

    def __init__(self, folders, first, last=float("inf"), *, kill=False, on_fault=lambda: None):
        self._folders, self._first, self._last, self._kill = [str(folder) for folder in folders], first, last, kill
        self.count, self._on_fault = 0, on_fault

    @property
    def was_met(self):
        return self.count >= self._first

    def _operation(self):
        self.count += 1
        if self._first <= self.count <= self._last:
            self._on_fault()
            raise Killed if self._kill else OSError(errno.ENOSPC, "No space left on device")

    def _is_watched(self, path):
        # rmtree gives bare names, relative to a folder that it has opened.
        return not os.path.isabs(path) or any(folder in str(path).replace("/.", "/") for folder in self._folders)  # noqa: PTH117

    @contextlib.contextmanager
    def active(self):
        real_open = Path.open

        def failing(real):
            def call(path, *args, **kwargs):
                if self._is_watched(path):
                    self._operation()
                return real(path, *args, **kwargs)

            return call

        def failing_open(path, mode="r", *args, **kwargs):
            if not {"w", "+"} & set(mode) or not self._is_watched(path):
                return real_open(path, mode, *args, **kwargs)
            self._operation()
            return _FailingFile(real_open(path, mode, *args, **kwargs), self._operation)

        with contextlib.ExitStack() as stack:
            for name in ("mkdir", "rmdir", "unlink", "replace"):
                stack.enter_context(mock.patch.object(os, name, failing(getattr(os, name))))
            stack.enter_context(mock.patch.object(Path, "open", failing_open))
            stack.enter_context(mock.patch.object(os, "fsync"))  # No test cuts the power, and syncing is slow.
            yield self


class _FailingFile(contextlib.AbstractContextManager):
    """Fails halfway through a file's first write, or when it is flushed."""

    def __init__(self, file, operation):
        self._file, self._operation = file, operation
        self.tell, self.fileno, self.seek, self.truncate = file.tell, file.fileno, file.seek, file.truncate

    def write(self, piece):
        if self._file.tell():
            return self._file.write(piece)
        half = self._file.write(piece[: len(piece) // 2])
        self._operation()
        return half + self._file.write(piece[half:])

    def flush(self):
        self._operation()
        self._file.flush()

    def __exit__(self, *_):
        self._file.close()


class RamFaults(TorchDispatchMode):
    """Fails one of torch's allocations as its CPU allocator does, `countdown` allocations from now."""

    countdown = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.countdown is not None and not (func._schema.is_mutable or func.is_view):
            self.countdown -= 1
            if self.countdown < 0:
                self.countdown = None
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.")
        return func(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def damage(checkpoint, name, how):
    path = checkpoint / name
    content = path.read_bytes()
    if how == "remove":
        path.unlink()
    elif how == "truncate":
        path.write_bytes(content[: len(content) // 2])
    else:
        path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
