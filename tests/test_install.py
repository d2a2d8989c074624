"""Getting onto a user's machine."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from scripts import environment, torch_build
from scripts.torch_build import Card
from tests.support.commands import ROOT


@pytest.mark.parametrize(
    ("system", "card", "build"),
    [
        ("Windows", None, None),
        ("Windows", Card(8.6, 581), "cu130"),
        ("Linux", Card(12.0, 580), None),
        ("Linux", Card(6.1, 580), "cu126"),  # A GTX 1080, which CUDA 13 has dropped.
        ("Windows", Card(8.9, 560), "cu126"),
        ("Linux", Card(3.5, 470), "cpu"),
        ("Linux", None, "cpu"),
        ("Linux", torch_build.deciding([Card(8.6, 581), Card(6.1, 581), Card(3.5, 581)]), "cu126"),
        ("Windows", torch_build.deciding([Card(12.0, 581), Card(6.1, 581)]), "cu130"),
    ],
)
def test_the_build_of_torch_suits_both_card_and_driver(system, card, build):
    index, _ = torch_build.choose_index(system, card)
    assert (index and index.rpartition("/")[2]) == build


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: torch_build.choose_index("Linux", Card(12.0, 570)), "Update the driver"),
        (lambda: torch_build.require_supported((3, 9), "Linux", "x86_64"), "needs a newer one"),
        (lambda: torch_build.require_supported((3, 19), "Linux", "x86_64"), "torch has no build for it"),
        (lambda: torch_build.require_supported((3, 12), "Darwin", "x86_64"), "no build for Darwin on x86_64"),
    ],
)
def test_a_machine_with_no_build_of_torch_is_told_so(attempt, message):
    with pytest.raises(torch_build.Unsupported, match=message):
        attempt()


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_a_broken_install_starts_afresh_and_a_finished_one_is_not_repeated(is_interrupted, tmp_path, monkeypatch):
    folder, installs = tmp_path / ".venv", []
    python = folder / environment.PYTHON.relative_to(environment.VENV)
    for name, value in {"VENV": folder, "PYTHON": python, "_UNFINISHED": folder / "unfinished"}.items():
        monkeypatch.setattr(environment, name, value)

    def call(command, **_):
        if "venv" in command:
            venv.create(folder)
        elif not installs and "--editable" in command:
            installs.append("interrupted")
            (folder / "half a package").touch()
            if is_interrupted:
                raise KeyboardInterrupt
            return 1
        elif "--editable" in command:
            installs.append(command[-1])
        return 0

    monkeypatch.setattr(subprocess, "call", call)
    with pytest.raises(SystemExit, match="again"):
        environment.install()
    for extra in ("", "", "test", "", "test"):
        assert environment.install(extra) == python
    assert installs == ["interrupted", ".", ".[test]"]
    assert not (folder / "half a package").exists()

    (folder / "installed-app").write_text("of an earlier release", encoding="ascii")
    monkeypatch.setattr(subprocess, "call", lambda command, **_: "pip" in command)
    with pytest.raises(SystemExit, match="The install failed"):
        environment.install()
    assert not (folder / "unfinished").exists()  # An update with no network must not cost a working environment.


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_trains_and_exports(source, tiny_model, tmp_path):
    def run(*command, cwd=tmp_path):
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(list(map(str, command)), cwd=cwd, env=settings, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "."],
        ):
            run("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"

    # The new environment borrows this one's libraries, to spare gigabytes, but cannot see the checkout.
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "env", "platbase": tmp_path / "env"})
    python, lowmem = (Path(paths["scripts"]) / name for name in ("python", "lowmem"))
    run(sys.executable, "-m", "pip", "--python", shutil.which(python), "install", "--no-deps", package)
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    shutil.rmtree(copy, ignore_errors=True)

    sample = run(python, "-c", "from lowmem_ui import api; import lowmem_ui.ui.page; print(api.sample_data())")
    assert Path(sample).is_relative_to(tmp_path / "env")
    run(lowmem, "train", "--model", tiny_model(), "--data", sample, "--preset", "quick-test", "--run", "run")
    assert json.loads(run(lowmem, "status", "run", "--json"))["step"] == 5
    assert (Path(run(lowmem, "export", "run", "--out", "merged")) / "model.safetensors").exists()


@pytest.mark.slow
def test_the_engine_works_with_the_oldest_libraries_that_the_package_accepts(tmp_path):
    oldest = [
        "transformers==5.15.*",
        "peft==0.22.*",
        "accelerate==1.14.*",
        "huggingface-hub==1.27.*",
        "tokenizers==0.22.*",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, *oldest], check=True
    )
    chosen = "(every_gradient and cpu and nf4) or (merged_logits and none) or (chat and cpu) or these_families"
    chosen += " or every_option or quantised_export or read_back or outages"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "tests/worker",
        "tests/exports",
        "tests/plan/test_outages.py",
        "-k",
        chosen,
        f"--basetemp={tmp_path / 'temp'}",
    ]
    result = subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
