"""The package in an environment of the user's own. tests/install covers the installer."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import ROOT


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
    chosen += " or every_option or quantised_export or read_back or outages or compat"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        *("--all", "-m", "not slow"),
        "tests/worker",
        "tests/exports",
        "tests/models/test_outages.py",
        "tests/models/test_hub_compat.py",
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
        timeout=2400,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
