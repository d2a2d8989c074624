"""The real command, in real processes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from lowmem_ui import api, system
from tests.support.runs import notes_of

ROOT = Path(__file__).parents[2]
OUR_WARNING = re.compile(r"lowmem_ui[/\\](?!.*site-packages).*\.py:\d+: \w+Warning")


def lowmem(*arguments, expect=0, env=None, cwd=None):
    """Libraries read their settings as they are imported, so a command with an `env` gets a fresh process."""
    command = [
        *([sys.executable, "-m", "lowmem_ui"] if env else system.python_command("lowmem_ui")),
        *map(str, arguments),
    ]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        **(env or {}),
    }
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, cwd=cwd, timeout=900)
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert not OUR_WARNING.search(result.stderr)
    return result


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def json_of(*arguments, **options):
    return json.loads(lowmem(*arguments, "--json", **options).stdout)


def wait_until(run, condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition(status := api.status(run)):
        assert time.monotonic() < deadline and status["state"] != "finished", notes_of(status)
        time.sleep(0.2 if system.IS_WINDOWS else 0.02)  # Under Wine, reading a status is slow work itself.
    return status
