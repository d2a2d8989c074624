"""A copy of the real installer around a stub of the app, on a machine of the test's choice."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from packaging.tags import mac_platforms

from scripts import repair
from tests.support import indexes, pretence
from tests.support.commands import ROOT

_APP = """
import importlib.metadata, json, sys
def main():
    libraries = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    facts = {"prefix": sys.prefix, "base": sys.base_prefix, "source": __file__, "arguments": sys.argv[1:]}
    print("The app started:", json.dumps(libraries | facts))
"""


def _mac(version):
    release = f"{version + 9 if version < 26 else version - 1}.6.0"
    kernel = f"Darwin Kernel Version {release}: Mon Apr 22 20:49:37 PDT 2024; root:xnu-8796~1/RELEASE_ARM64_T6000"
    return "Darwin", "arm64", release, kernel, list(mac_platforms((version, 0), "arm64"))


SYSTEMS = {
    name: dict(zip(("system", "machine", "release", "version", "tags"), facts, strict=True))
    for name, facts in {
        "Windows": ("Windows", "AMD64", "11", "10.0.26100", ["win_amd64"]),
        "Linux": ("Linux", "x86_64", "6.8.0-45-generic", "#45-Ubuntu SMP", ["manylinux_2_28_x86_64"]),
        "Linux on Arm": ("Linux", "aarch64", "6.6.51+rpt-rpi-2712", "#1 SMP", ["manylinux_2_28_aarch64"]),
        **{f"macOS {version}": _mac(version) for version in (11, 12, 13, 14, 26)},
    }.items()
}


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n", "utf-8")
    path.chmod(0o755)


class Checkout:
    def __init__(self, folder, python, url):
        self.root, self.python, self.tools = folder / "app", python, folder / "tools"
        shutil.copytree(ROOT / "scripts", self.root / "scripts", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("app.py", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root)
        (self.root / "lowmem_ui").mkdir()
        for name, source in {"__init__": "", "cli": _APP, "__main__": "from .cli import main; main()"}.items():
            (self.root / "lowmem_ui" / f"{name}.py").write_text(source, "utf-8")
        self.tools.mkdir()
        shutil.copy(pretence.__file__, self.tools / "sitecustomize.py")
        self.settings = indexes.isolated(url) | {"PATH": str(self.tools), "PYTHONPATH": str(self.tools)}
        self.pretend("Linux")

    @property
    def venv(self):
        return self.root / ".venv"

    def pretend(self, system, card=None):
        """`card` is what nvidia-smi prints, or None for a machine without that program."""
        self.settings["PRETEND_SYSTEM"] = json.dumps(SYSTEMS[system])
        program = self.tools / ("nvidia-smi.bat" if os.name == "nt" else "nvidia-smi")
        program.unlink(missing_ok=True)
        if card and os.name == "nt":
            program.write_text(f"@echo {card}\n", "ascii")
        elif card:
            write_program(program, f"echo {card}")

    def move(self, name):
        self.root = self.root.rename(self.root.with_name(name))

    def library_file(self, name):
        (path,) = repair._in_libraries(self.venv, name)
        return path

    def run(self, *command, **settings):
        """Run `python app.py`, or `command`. What it printed on both streams is in `stdout`."""
        return subprocess.run(
            command or [self.python, self.root / "app.py"],
            cwd=self.tools,
            env=self.settings | settings,
            input="\n",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=600,
        )

    def start(self, *command, **settings):
        """Run it, and return what the app found around it, with all that was printed under "said"."""
        result = self.run(*command, **settings)
        assert result.returncode == 0 and "The app started:" in result.stdout, result.stdout
        found = json.loads(result.stdout.partition("The app started:")[2])
        assert Path(found["prefix"]).samefile(self.venv) and Path(found["source"]).parents[1].samefile(self.root)
        return found | {"said": result.stdout}

    def fail(self, *command, **settings):
        result = self.run(*command, **settings)
        assert result.returncode == 1 and "The app started:" not in result.stdout, result.stdout
        return result.stdout
