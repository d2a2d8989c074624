"""The GitHub Actions workflow, as far as it can be checked away from GitHub."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import indexes
from tests.support.commands import ROOT

WORKFLOW = ROOT / ".github" / "workflows" / "test.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_finds_no_fault():
    result = subprocess.run(["actionlint", WORKFLOW], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr


def test_it_runs_the_readmes_commands():
    commands = re.findall(r"(?m)^(python \S+\.py)\b", (ROOT / "README.md").read_text("utf-8"))
    steps = re.findall(r"run: (.*)", WORKFLOW.read_text("utf-8"))
    assert len(commands) >= 2 and all(any(command in step for step in steps) for command in commands)


def see_page(*command):
    command = [sys.executable, "-m", "scripts.see_page", sys.executable, *command]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=600)


def test_an_app_that_ends_or_only_claims_to_have_a_page_fails_the_workflow(tmp_path):
    assert "before it opened the page" in see_page("-c", "pass").stderr
    with indexes.serving(tmp_path) as server:
        result = see_page("-uc", f"import time; print('The page is at {server.url}'); time.sleep(900)")
    assert result.returncode == 1 and "does not answer" in result.stderr


@pytest.mark.slow
def test_the_real_page_is_seen_to_answer():
    result = see_page("-m", "lowmem_ui", "ui", "--no-browser")
    assert result.returncode == 0 and "The page answers." in result.stdout, result.stdout + result.stderr
