import subprocess
import sys

import pytest

from tests.support.commands import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_nothing_is_lost_or_changed_on_a_short_walk():
    command = [sys.executable, "-m", "scripts.soak", "--moves", "120"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "nothing lost" in result.stdout
