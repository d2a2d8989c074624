"""Unpacks the data files of a zip into the cache."""

import contextlib
import hashlib
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from lowmem_ui import folders, system
from lowmem_ui.data import limits
from lowmem_ui.data.contents import is_hidden
from lowmem_ui.errors import InputError

_NOT_IN_A_NAME = re.compile(r'(?i)[\x00-\x1f<>:"|?*]|^(?=(con|nul|aux|prn|com\d|lpt\d)(\.|$))')
_MOST_NAME_CHARACTERS = 80
_ENCRYPTED = 0x1


def names_in_zip(path: Path) -> list[PurePosixPath]:
    with _opened(path) as archive:
        return list(_members(archive))


def unpacked(path: Path, names: Sequence[PurePosixPath]) -> list[Path]:
    """Unpack the named files, unless that has been done before, and return where they are."""
    with _opened(path) as archive:
        members = _members(archive)
        wanted = [members[name] for name in names]
        if len(wanted) > limits.FILES:
            raise InputError(f"{path.name} holds over {limits.FILES:,} data files. Give a part of it.")
        # zipfile never returns more of a file than its stated size.
        limits.require_size(f"{path.name}, unpacked,", sum(member.file_size for member in wanted))
        if any(member.flag_bits & _ENCRYPTED for member in wanted):
            raise InputError(f"{path.name} is protected by a password. Unpack it yourself, and give the folder.")
        identity = repr([(member.filename, member.file_size, member.CRC) for member in wanted])
        folder = folders.cache() / "uploads" / hashlib.sha256(identity.encode()).hexdigest()[:12]
        # Each file has a numbered folder, so no name in the zip decides where anything is written.
        targets = [folder / str(number) / _harmless(name.name) for number, name in enumerate(names, 1)]
        for member, target in zip(wanted, targets, strict=True):
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, system.replacing(target) as file:
                    shutil.copyfileobj(source, file)
    return targets


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError):
        raise InputError(f"{path.name} is damaged, or is not a zip. Download it again.") from None
    except (NotImplementedError, OSError) as error:
        raise InputError(
            f"{path.name} cannot be unpacked into {folders.cache()} ({error}). Unpack it yourself, and give the folder."
        ) from None


def _members(archive: zipfile.ZipFile) -> dict[PurePosixPath, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        *parents, name = member.filename.replace("\\", "/").split("/")
        parents = [parent for parent in parents if parent.strip(".")]
        if name and not any(map(is_hidden, (*parents, name))):
            members[PurePosixPath(*parents, name)] = member
    return members


def _harmless(name: str) -> str:
    """Return a file name that is valid on every system, with its suffix kept."""
    return _NOT_IN_A_NAME.sub("_", name[-_MOST_NAME_CHARACTERS:])
