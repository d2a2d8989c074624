"""The launchers find a Python that fits, or fetch one."""

import hashlib
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tarfile
import urllib.request
import zipfile
from pathlib import Path

import pytest

from tests.support import indexes
from tests.support.checkouts import SYSTEMS, write_program
from tests.support.commands import ROOT

PINS = Path("scripts", "fetched-python.txt")
WHEELS = re.findall(r"(?m)^(\S+) ([0-9a-f]{64}) (\S+)$", (ROOT / PINS).read_text("ascii"))
needs_sh = pytest.mark.skipif(os.name == "nt", reason="this launcher is a shell script")
_USUAL_TOOLS = "chmod curl cut dirname getconf ln mkdir mv perl rm sha256sum shasum uname unzip wget"
_STUB_UV = """#!/bin/sh
[ "$UV_FAILS" ] && exit 2
install_name_tool || exit 3
echo "uv was asked for $3"
mkdir -p "$5/cpython-3.13.1-stub/bin"
printf '#!/bin/sh\\necho "The fetched Python ran $*"' >"$5/cpython-3.13.1-stub/bin/python3"
chmod +x "$5/cpython-3.13.1-stub/bin/python3"
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    with indexes.serving(tmp_path / "files") as server:
        yield server


@pytest.fixture
def no_python(new_checkout, files, tmp_path):
    """A machine with the usual tools and an empty home, on which uv comes from a server of the test's."""
    for name in _USUAL_TOOLS.split():
        if path := shutil.which(name):
            write_program(new_checkout.tools / name, f'exec "{path}" "$@"')
    if not (shutil.which("unzip") and (shutil.which("curl") or shutil.which("wget"))):
        pytest.skip("the launcher needs unzip, and curl or wget")
    (tmp_path / "home").mkdir()
    settings = {name: value for name, value in new_checkout.settings.items() if not name.startswith("XDG_")}
    own = {"HOME": str(tmp_path / "home"), "DISPLAY": "", "WAYLAND_DISPLAY": "", "no_proxy": "127.0.0.1"}
    new_checkout.settings = settings | own | {"LOWMEM_PYPI_FILES": files.url}
    return new_checkout


@pytest.fixture
def stub_uv(no_python, tmp_path):
    path = tmp_path / "files" / "uv.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("uv-0.1.data/scripts/uv", _STUB_UV)
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    pins = no_python.root / PINS
    pins.write_text(re.sub(r"[0-9a-f]{64} .*", f"{checksum} uv.whl", pins.read_text("ascii")), "ascii")
    return path


def launcher(checkout, name="start-linux.sh"):
    return checkout.root / "scripts" / name


def set_system(checkout, facts, glibc="glibc 2.28"):
    answers = {"-s": "system", "-m": "machine", "-r": "release", "-v": "version"}
    cases = " ".join(f"{flag}) echo '{facts[name]}';;" for flag, name in answers.items())
    write_program(checkout.tools / "uname", f"case $1 in {cases} esac")
    write_program(checkout.tools / "getconf", f"echo {glibc}")


@needs_sh
def test_a_python_that_fits_is_used_and_one_that_does_not_is_passed_over(no_python, files):
    (no_python.root / "app.py").write_text("import sys; print('Given', sys.argv[1:])", "ascii")
    (no_python.tools / "debian").mkdir()
    (no_python.tools / "debian" / "ensurepip.py").write_text("raise ImportError", "ascii")
    unfit = f'[ "$1" = app.py ] && exit 1; PYTHONPATH="{no_python.tools}/debian" exec "{no_python.python}" "$@"'
    write_program(no_python.tools / "python3.13", unfit)
    write_program(no_python.tools / "python3", f'exec "{no_python.python}" "$@"')
    result = no_python.run(launcher(no_python), "--password", "two words")
    assert (result.returncode, result.stdout, files.asked) == (0, "Given ['--password', 'two words']\n", [])


@needs_sh
@pytest.mark.parametrize(
    ("facts", "name", "build"),
    [
        (SYSTEMS["Linux"], "start-linux.sh", "linux-x86_64-gnu"),
        (SYSTEMS["Linux on Arm"], "start-linux.sh", "linux-aarch64-gnu"),
        (SYSTEMS["macOS 12"] | {"machine": "x86_64"}, "start-macos.command", "macos-aarch64-none"),  # Under Rosetta.
    ],
)
def test_with_no_python_one_is_fetched_once(facts, name, build, no_python, stub_uv, files):
    set_system(no_python, facts)
    first, second = (no_python.run(launcher(no_python, name), "--port", "1").stdout for _ in range(2))
    assert f"-{build}\n" in first and first.endswith("The fetched Python ran app.py --port 1\n")
    assert second == "The fetched Python ran app.py --port 1\n" and files.asked == ["/uv.whl"]


@needs_sh
def test_apples_stub_of_python_is_never_run(no_python, stub_uv):
    if not os.access("/usr/bin/python3", os.X_OK):
        pytest.skip("this machine has no /usr/bin/python3")
    set_system(no_python, SYSTEMS["macOS 14"])
    (no_python.root / "scripts" / "supported.py").write_text("open('it ran', 'w')", "ascii")
    result = no_python.run(launcher(no_python), PATH=f"{no_python.tools}:/usr/bin")
    assert "The fetched Python ran" in result.stdout and not (no_python.root / "it ran").exists()


@needs_sh
def test_a_fetch_that_fails_says_why_and_the_next_start_finishes_it(no_python, stub_uv, files):
    set_system(no_python, SYSTEMS["Linux"])
    files.refuses = "/"
    assert "could not be downloaded" in no_python.fail(launcher(no_python))
    files.refuses = None
    whole = stub_uv.read_bytes()
    stub_uv.write_bytes(whole + b"altered")
    said = no_python.fail(launcher(no_python))
    assert "not the file expected" in said and "python.org/downloads" in said and "uv was asked" not in said
    stub_uv.write_bytes(whole)
    assert "Python could not be fetched" in no_python.fail(launcher(no_python), UV_FAILS="1")
    assert "The fetched Python ran" in no_python.run(launcher(no_python)).stdout


@needs_sh
@pytest.mark.parametrize(
    ("facts", "glibc", "message"),
    [
        (SYSTEMS["macOS 11"], "", "macOS 12 or newer"),
        (SYSTEMS["macOS 14"] | {"machine": "x86_64", "version": "RELEASE_X86_64"}, "", "no build for this computer"),
        (SYSTEMS["Linux"], "glibc 2.27", "glibc 2.28 or newer"),
        (SYSTEMS["Linux"], "", "glibc 2.28 or newer"),
    ],
)
def test_nothing_is_fetched_for_a_system_that_torch_lacks(facts, glibc, message, no_python, files):
    set_system(no_python, facts, glibc)
    assert message in no_python.fail(launcher(no_python)) and not files.asked


def test_the_batch_file_has_the_line_ends_that_cmd_needs_to_find_its_labels():
    text = (ROOT / "scripts" / "start-windows.bat").read_bytes().decode("ascii")
    assert text.count("\n") == text.count("\r\n")
    assert set(re.findall(r"(?:goto |call :)(\w+)", text)) == set(re.findall(r"(?m)^:(\w+)", text))


@pytest.mark.skipif(os.name != "nt", reason="this launcher is a batch file")
def test_on_windows_a_python_that_fits_is_used_and_a_wrong_download_is_not_run(new_checkout, files, tmp_path):
    (new_checkout.root / "app.py").write_text("import sys; print('Given', sys.argv[1:])", "ascii")
    batch = launcher(new_checkout, "start-windows.bat")
    result = new_checkout.run(batch, "two words", PATH=str(new_checkout.python.parent))
    assert (result.returncode, result.stdout.strip()) == (0, "Given ['two words']")

    (address,) = (address for system, _, address in WHEELS if system.startswith("windows"))
    (tmp_path / "files" / address).parent.mkdir(parents=True)
    (tmp_path / "files" / address).write_bytes(b"something else")
    assert "not the file expected" in new_checkout.fail(batch, LOWMEM_PYPI_FILES=files.url)


@pytest.mark.slow
def test_pypi_lists_each_pinned_wheel_of_uv_with_its_checksum():
    with urllib.request.urlopen("https://pypi.org/simple/uv/", timeout=120) as answer:
        listing = answer.read().decode()
    assert len(WHEELS) == 4 and all(f"/{address}#sha256={checksum}" in listing for _, checksum, address in WHEELS)


def pack_this_python(path):
    """An archive laid out as those that uv fetches."""
    name = f"python{sysconfig.get_python_version()}"
    unwanted = {"__pycache__", "site-packages", "test", "idlelib", "tkinter", "lib2to3"}

    def wanted(member):
        return None if unwanted & set(member.name.split("/")) or member.name.endswith(".a") else member

    with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
        for alias in (name, "python3"):
            archive.add(sys._base_executable, f"python/bin/{alias}")
        archive.add(sysconfig.get_path("stdlib"), f"python/lib/{name}", filter=wanted)
        for library in Path(sys.base_prefix, "lib").glob(f"lib{name}.so*"):
            archive.add(library, f"python/lib/{library.name}")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux can any Python be packed as a stand-in")
def test_the_real_uv_fetches_a_python_that_moves_with_the_folder(no_python, files, index, tmp_path):
    system = f"linux-{platform.machine()}-gnu"
    (address,) = (address for name, _, address in WHEELS if name == system)
    (tmp_path / "files" / address).parent.mkdir(parents=True)
    urllib.request.urlretrieve(f"https://files.pythonhosted.org/{address}", tmp_path / "files" / address)
    pack_this_python(tmp_path / "files" / "python.tar.gz")
    entry = dict(zip(("major", "minor", "patch"), sys.version_info, strict=False))
    entry |= {"name": "cpython", "os": "linux", "libc": "gnu", "arch": {"family": platform.machine(), "variant": None}}
    entry |= {"url": f"{files.url}/python.tar.gz", "prerelease": "", "sha256": None, "variant": None}
    (tmp_path / "list.json").write_text(json.dumps({f"cpython-{platform.python_version()}-{system}": entry}), "ascii")
    no_python.settings["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(tmp_path / "list.json")
    pins = no_python.root / PINS
    pins.write_text(
        re.sub(r"(?m)^python .*", f"python {sysconfig.get_python_version()}", pins.read_text("ascii")), "ascii"
    )

    assert Path(no_python.start(launcher(no_python))["base"]).is_relative_to(no_python.root / ".uv")
    assert not list((tmp_path / "home").iterdir())

    files.asked.clear()
    index.asked.clear()
    no_python.move("another place")
    assert Path(no_python.start(launcher(no_python))["base"]).is_relative_to(no_python.root / ".uv")
    assert not files.asked and not index.asked
