"""An install that was interrupted, has moved or has lost its Python mends itself on the next start."""

import concurrent.futures
import json
import os
import re
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from scripts import repair
from scripts.pip_calls import Cause

pytestmark = pytest.mark.slow


def test_an_install_that_is_killed_again_and_again_is_finished_and_then_not_repeated(new_checkout, index):
    for ending in ("pip/_internal/cli/main.py", "torch/__init__.py", "stub_gradio/second.py"):
        new_checkout.fail(FAIL_WRITING=json.dumps([ending, None]))
    new_checkout.library_file("torch/__init__.py").write_bytes(b"")  # A power cut leaves such files.
    assert "does not work" not in new_checkout.start()["said"]
    assert all(new_checkout.library_file(name).read_bytes() for name in ("stub_gradio/second.py", "torch/__init__.py"))

    index.asked.clear()
    assert new_checkout.start()["said"].startswith("The app started") and not index.asked


def test_a_failed_update_or_install_of_the_test_tools_costs_nothing_that_worked(checkout, closed_address):
    checkout.start()
    offline = {"PIP_INDEX_URL": f"http://{closed_address}"}
    assert Cause.NETWORK.value in checkout.fail(checkout.python, checkout.root / "scripts" / "test.py", **offline)
    assert "pytest" not in checkout.start(**offline)

    pins = checkout.root / "scripts" / "tested-versions.txt"
    pins.write_bytes(pins.read_bytes() + b"# A new release.\n")
    assert Cause.NETWORK.value in checkout.fail(**offline)
    assert "Successfully installed lowmem_ui-0.1\n" in checkout.start()["said"]  # Everything else was still there.


def test_two_starts_at_once_install_once(checkout):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        starts = [pool.submit(checkout.start) for _ in range(2)]
    assert sum("Installing torch" in start.result()["said"] for start in starts) == 1


def test_a_folder_that_moves_or_loses_its_python_is_mended_without_the_network(checkout, index, tmp_path):
    checkout.start()
    index.asked.clear()
    checkout.move("Мои программы (1)")
    assert "Successfully installed" not in checkout.start(PYTHONIOENCODING="cp1252")["said"]
    commands = repair.python_of(checkout.venv).parent
    checkout.start(shutil.which("lowmem", path=commands))  # This has no help from app.py in finding the source.
    assert str(checkout.venv) in checkout.run(shutil.which("pip", path=commands), "--version").stdout
    assert checkout.root.name in (commands / "activate").read_text("utf-8")

    settings = checkout.venv / "pyvenv.cfg"

    def lose_python():
        settings.write_text(re.sub(r"(?m)^(home|executable) = ", r"\g<0>gone", settings.read_text("utf-8")), "utf-8")
        for link in commands.glob("python*") if os.name != "nt" else []:
            link.unlink()
            link.symlink_to(tmp_path / "gone")

    lose_python()
    checkout.start()
    assert not index.asked

    lose_python()  # This time it was another version, whose compiled libraries are of no use.
    settings.write_text(re.sub(r"version = .*", "version = 3.99.0", settings.read_text("utf-8")), "utf-8")
    stale = checkout.library_file("torch") / "compiled for another Python"
    stale.touch()
    assert "gradio" in checkout.start() and not stale.exists()


def test_an_environment_left_by_a_python_that_does_not_fit_is_not_taken_for_working(new_checkout):
    """Debian's Python without python3-venv leaves one, which a Python that fits must then take over."""
    venv.create(new_checkout.venv, symlinks=os.name != "nt")
    assert repair.working_base(new_checkout.venv)
    no_ensurepip = "import sys; sys.modules['ensurepip'] = None"
    libraries = sysconfig.get_path("purelib", "venv", {"base": new_checkout.venv})
    Path(libraries, "debian.pth").write_text(no_ensurepip, "ascii")
    assert repair.working_base(new_checkout.venv) is None
