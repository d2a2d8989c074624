"""Installs what the checks need into .venv, and runs them: ruff, mypy, import-linter and pytest.

--all adds the slow tests. Other arguments go to pytest.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))

from scripts import environment


def main() -> int:
    python = str(environment.install("test"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of processes compiles the source anew.
    checks = [
        [python, "-m", "ruff", "check"],
        [python, "-m", "ruff", "format", "--check"],
        [python, "-m", "mypy"],
        [python, "-m", "mypy", "--platform", "win32", "lowmem_ui/system.py", "scripts/environment.py"],
        [str(environment.PYTHON.with_name("lint-imports")), "--no-cache"],
        [
            python,
            "-m",
            "pytest",
            "-q",
            "--numprocesses",
            "auto",
            "--maxprocesses",
            "4",
            "--dist",
            "worksteal",
            *sys.argv[1:],
        ],
    ]
    return max(abs(subprocess.call(check, cwd=environment.ROOT)) for check in checks)


if __name__ == "__main__":
    sys.exit(main())
