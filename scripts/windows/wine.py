"""A Windows machine in a folder: a Wine prefix, Python for Windows, and an environment with the tested libraries."""

import contextlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
_VERSIONS = ROOT / "scripts" / "tested-versions.txt"
_PYTHON = "python=3.11"
_TEST_TOOLS = ["hypothesis", "pytest"]
_LONGEST_MINUTES = 45
_LINKER = "x86_64-w64-mingw32-ld"
_DEBIAN_PACKAGES = {"wine": ["wine", "wine64"], _LINKER: ["binutils-mingw-w64-x86-64"]}
# Libraries written in Rust take random numbers from a DLL that Wine 8 lacks. An older function does the same work.
_FORWARDING_DLL = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
_SETTINGS = {
    "WINEARCH": "win64",
    "WINEDEBUG": "-all",
    # Microsoft's own runtimes are used. Wine neither offers to fetch .NET and a browser, nor adds to the menus.
    "WINEDLLOVERRIDES": "ucrtbase,msvcp140=n,b;mscoree=;mshtml=;winemenubuilder.exe=",
    "KMP_AFFINITY": "disabled",  # torch's OpenMP otherwise aborts on Wine's description of the processor.
    "LC_ALL": "C.UTF-8",  # Wine spells file names in the locale's encoding.
}


class SetUpError(Exception):
    """The machine could not be made. The message says what would help."""


class Machine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix, self._python, self._venv = folder / "prefix", folder / "python", folder / "venv"

    def set_up(self) -> None:
        """Make whatever is missing, unfinished or out of date."""
        version = subprocess.run(["wine", "--version"], env=self._environment(), capture_output=True, encoding="utf-8")
        recipe = Path(__file__).read_text("utf-8")
        libraries = [recipe, str(self._venv), _requirements(), _VERSIONS.read_text("utf-8")]
        keep_made(self._prefix, [recipe, version.stdout], self._make_prefix)
        keep_made(self._python, [recipe], self._make_python)
        keep_made(self._venv, libraries, self._make_venv)

    def python(self, *arguments: str) -> int:
        """Run the environment's Python in the checkout, and return its exit code."""
        return self._call(str(self._venv / "Scripts" / "python.exe"), *arguments)

    def shut_down(self) -> None:
        """End every process of this machine, and those of no other Wine prefix."""
        if self._prefix.exists():
            for flag in ("--kill", "--wait"):
                subprocess.run(["wineserver", flag], env=self._environment(), capture_output=True)

    def _make_prefix(self) -> None:
        _say("Making a Wine prefix. Wine may say that its 32-bit half is missing, which is not needed.")
        self._prefix.mkdir()
        # Wine links the Windows user's documents to HOME, and the tests have no business in the real one.
        _require(self._call("winecfg", "-v", "win10", HOME=str(self._prefix)), "Wine could not make a prefix")
        dll = self._prefix / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
        if not dll.exists():
            definition = self._prefix / "bcryptprimitives.def"
            definition.write_text(_FORWARDING_DLL, "ascii")
            _require(subprocess.call([_LINKER, "-shared", "-e", "0", "-o", dll, definition]), f"{_LINKER} failed")

    def _make_python(self) -> None:
        _say("Fetching Python for Windows from conda-forge.")
        if not shutil.which("micromamba"):
            raise SetUpError("micromamba fetches Python for Windows, and is not on PATH. Install it, and try again.")
        create = ["micromamba", "create", "--yes", "--quiet", "--platform", "win-64", "--prefix", str(self._python)]
        code = subprocess.call([*create, "--override-channels", "--channel", "conda-forge", _PYTHON])
        _require(code, "micromamba could not fetch Python. Check the network and the free disk space")
        # micromamba lays some packages out as on Linux, and Wine would take their lib for Python's own Lib.
        shutil.rmtree(self._python / "lib", ignore_errors=True)

    def _make_venv(self) -> None:
        """pip runs inside Wine: on Linux it would choose the dependencies of Linux, even when given --platform."""
        _say("Installing the libraries' Windows builds. This takes some minutes, and happens once.")
        code = self._call(str(self._python / "python.exe"), "-m", "venv", windows_path(self._venv))
        _require(code, "Python for Windows could not make an environment")
        options = ["--quiet", "--no-compile", "--only-binary=:all:", "--disable-pip-version-check"]
        options += ["--cache-dir", windows_path(self.folder / "downloads"), "--constraint", windows_path(_VERSIONS)]
        code = self.python("-m", "pip", "install", *options, *_requirements())
        _require(code, "pip could not install the libraries. Check the network and the free disk space")

    def _call(self, *command: str, **settings: str) -> int:
        """Leaves nothing running. The output goes through a pipe, so that Wine does the same without a terminal."""
        with subprocess.Popen(
            ["wine", *command],
            cwd=ROOT,
            env={**self._environment(), **settings},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout
            (relay := threading.Thread(target=_relay, args=[process.stdout.fileno()])).start()
            try:
                return process.wait(60 * _LONGEST_MINUTES)
            except subprocess.TimeoutExpired:
                _say(f"This has not ended in {_LONGEST_MINUTES} minutes, so it is taken to hang.")
                return 1
            finally:
                self.shut_down()  # Whatever the command has left running would keep the pipe open.
                process.kill()
                relay.join()

    def _environment(self) -> Mapping[str, str]:
        """Settings of Linux's Python, pytest or display mean nothing there, or would change what is tested."""
        foreign = ("PYTHON", "PYTEST", "VIRTUAL_ENV", "LOWMEM", "DISPLAY", "WAYLAND_DISPLAY")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(foreign)},
            **_SETTINGS,
            "WINEPREFIX": str(self._prefix),
            "WINEPATH": windows_path(self._python / "Library" / "bin"),
            "PYTHONPYCACHEPREFIX": windows_path(self._venv / "compiled"),  # Apart from what Linux's Python compiles.
        }


@contextlib.contextmanager
def running() -> Iterator[Machine]:
    """The machine, ready for use. It is kept in the temporary folder for next time, and serves one caller at a time."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise SetUpError("This needs Linux on x86-64. On Windows itself, `python scripts/test.py` runs the same tests.")
    import fcntl

    machine = Machine(Path(tempfile.gettempdir()) / f"lowmem-windows-{os.getuid()}")
    machine.folder.mkdir(mode=0o700, exist_ok=True)
    if machine.folder.lstat().st_uid != os.getuid():
        raise SetUpError(f"{machine.folder} belongs to another user. Set TMPDIR to a folder of your own.")
    with (machine.folder / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _install_programs(is_root=os.geteuid() == 0)
        machine.shut_down()  # An earlier caller may have been killed before it could.
        machine.set_up()
        yield machine


def keep_made(folder: Path, sources: Sequence[object], make: Callable[[], None]) -> None:
    """Have `make` fill `folder` afresh, unless it has already done so to the end, and from the same `sources`."""
    stamp, wanted = folder / "made-from.json", json.dumps(sources).encode()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    stamp.unlink(missing_ok=True)  # First, so that a half-removed folder is not trusted either.
    if folder.exists():
        shutil.rmtree(folder)
    make()
    stamp.write_bytes(wanted)


def windows_path(path: Path) -> str:
    """Wine shows Linux's files as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


def _requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], *_TEST_TOOLS]


def _install_programs(*, is_root: bool) -> None:
    missing = [name for program, names in _DEBIAN_PACKAGES.items() if not shutil.which(program) for name in names]
    if not missing:
        return
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *missing]
    if not is_root or not shutil.which("apt-get"):
        raise SetUpError(
            f"This needs Wine and MinGW's linker, {_LINKER}. On Debian or Ubuntu, run: sudo {shlex.join(install)}"
        )
    _say(f"Installing Debian's {', '.join(missing)}.")
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    for command in (["apt-get", "update"], install):
        _require(
            subprocess.call(command, env=environment, stdout=subprocess.DEVNULL), f"`{shlex.join(command)}` failed"
        )


def _relay(descriptor: int) -> None:
    while chunk := os.read(descriptor, 2**16):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _require(exit_code: int, failure: str) -> None:
    if exit_code:
        raise SetUpError(f"{failure}. The reason is above. Run the same command again to go on from here.")


def _say(text: str) -> None:
    print(f"\n== {text}", flush=True)
