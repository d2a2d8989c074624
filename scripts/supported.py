"""Which systems and Pythons our libraries have builds for.

The launchers run this file with each Python that they find. It exits with 0 if that Python will do.
"""

import contextlib
import importlib
import platform
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
_OLDEST_DARWIN = 21  # This is the kernel of macOS 12. pyarrow has no build for an older one.
_OLDEST_GLIBC = (2, 28)
_PROCESSORS = {"Linux": ("x86_64", "aarch64"), "Windows": ("amd64",), "Darwin": ("arm64",)}
# Debian ships ensurepip apart, and a Python that was compiled at home may lack any of the others.
_OPTIONAL_MODULES = ("ctypes", "ensurepip", "sqlite3", "ssl", "venv")


class Unsupported(Exception):
    """The libraries have no build for this machine or this Python. The message says what would help."""


class Python(NamedTuple):
    version: tuple[int, int]
    system: str
    processor: str  # What it was built for, which need not be what the machine has.
    is_standard: bool = True
    missing_modules: tuple[str, ...] = ()


def this_python() -> Python:
    processor = platform.machine().lower()
    if sysconfig.get_platform().startswith("win-") and platform.system() == "Windows":
        processor = sysconfig.get_platform().removeprefix("win-")
    return Python(
        sys.version_info[:2],
        platform.system(),
        processor if sys.maxsize > 2**32 else "32-bit processors",
        sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED"),
        tuple(name for name in _OPTIONAL_MODULES if not _can_import(name)),
    )


def require_python(python: Python) -> None:
    if not OLDEST_PYTHON <= python.version <= NEWEST_PYTHON:
        fault = "is version {}.{}".format(*python.version)
    elif python.processor not in _PROCESSORS.get(python.system, ()):
        fault = f"was built for {python.processor}, for which torch has no build on this system"
    elif not python.is_standard:
        fault = "is free-threaded or not CPython, and some of the libraries have no build for that"
    elif python.missing_modules:
        fault = f"lacks {' and '.join(python.missing_modules)}"
        fault += " (on Debian or Ubuntu, the package python3-venv)" * ("ensurepip" in python.missing_modules)
    else:
        return
    launcher = {"Windows": "start-windows.bat", "Darwin": "start-macos.command"}.get(python.system, "start-linux.sh")
    versions = "{}.{} to {}.{}".format(*OLDEST_PYTHON, *NEWEST_PYTHON)
    raise Unsupported(
        f"This Python {fault}. Start lowmem_ui with {Path('scripts', launcher)}, which fetches a Python that fits, "
        f"or install a 64-bit one from {versions} (python.org/downloads) and run this again with it."
    )


def require_system() -> None:
    """Refuse a machine on which no other Python would help."""
    system, processor = platform.system(), platform.machine()
    if system == "Darwin":
        # An Intel Python on Apple silicon is told that the processor is Intel's, but the kernel's name gives it away.
        if processor != "arm64" and "ARM64" not in platform.version():
            raise Unsupported("torch has no build for a Mac with an Intel processor. The notebook runs on Colab.")
        if _numbers(platform.release()) < (_OLDEST_DARWIN,):
            raise Unsupported("lowmem_ui needs macOS 12 or newer. Update macOS, which every such Mac can do.")
    elif system == "Linux" and processor in _PROCESSORS[system]:
        name, version = platform.libc_ver()
        if name != "glibc" or _numbers(version) < _OLDEST_GLIBC:
            raise Unsupported(
                "torch needs a Linux with glibc 2.28 or newer, such as Ubuntu 20.04, Debian 10 or RHEL 8. "
                f"This one has {version if name == 'glibc' else 'another C library'}."
            )
    elif system != "Windows":
        raise Unsupported(
            f"torch has no build for {system} on {processor}. It needs 64-bit Windows or Linux, or a Mac with Apple "
            "silicon. The notebook runs on Colab."
        )


def require_short_path(root: Path) -> None:
    """torch's deepest file lies 198 characters below this folder, and Windows allows 259 unless told otherwise."""
    if sys.platform == "win32" and len(str(root)) > 60:
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return
        raise Unsupported(
            f"The path {root} is too long for torch's files. Move the folder, for example to C:\\lowmem_ui."
        )


def _can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    return True


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version))


if __name__ == "__main__":
    try:
        require_python(this_python())
    except Unsupported as error:
        sys.exit(str(error))
