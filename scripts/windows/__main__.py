"""Sets up Wine and Python for Windows, and runs the tests of Windows there. Exits 0 only if every one passed.

Usage: python -m scripts.windows [options for pytest]
"""

import signal
import sys
import tempfile
from pathlib import Path

from scripts.windows import report, wine

_ONLY_FOR_LINUX = "tests/test_system.py::test_on_linux_"  # Any other test that is skipped counts as a failure.


def main(options: list[str]) -> int:
    if {"-h", "--help"} & set(options):
        print(__doc__)
        return 0
    files = [*sorted(wine.ROOT.glob("tests/windows/test_*.py")), wine.ROOT / "tests" / "test_system.py"]
    tests = [path.relative_to(wine.ROOT).as_posix() for path in files]
    with wine.running() as machine, tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch) / "results.xml"
        outputs = ["-p", "no:cacheprovider", "--junitxml", wine.windows_path(results)]
        code = machine.python("-m", "pytest", "--verbose", *outputs, *tests, "--deselect", _ONLY_FOR_LINUX, *options)
        problems = report.problems(results, tests)
    if code:
        problems.append(f"pytest exited with {code}.")
    print("\n".join(problems) or "Every test of Windows ran and passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that Wine is shut down then too.
    try:
        sys.exit(main(sys.argv[1:]))
    except wine.SetUpError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
