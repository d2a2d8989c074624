import subprocess
import sys

import pytest

from tests.support.commands import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the soak forks its workers")
def test_no_run_is_lost_or_changed_by_a_short_soak():
    command = [sys.executable, "-m", "scripts.soak", "--faults", "20"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "none lost" in result.stdout
