"""How `python -m scripts.windows` keeps its set-up and reaches its verdict. Nothing here needs Wine."""

import subprocess
import sys

import pytest

from scripts.windows import report, wine

TESTS = {
    "passes": "def test_a(): pass",
    "fails": "def test_b(): assert False",
    "skips": "import pytest\ndef test_c(): pytest.skip()",
    "errs": "def test_d(no_such_fixture): pass",
    "is_empty": "",
}


def test_only_a_test_that_ran_and_passed_counts(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").touch()
    files = [f"tests/test_{name}.py" for name in TESTS]
    for file, source in zip(files, TESTS.values(), strict=True):
        (tmp_path / file).write_text(source, encoding="utf-8")
    results = tmp_path / "results.xml"
    assert report.problems(results, files) == ["pytest ended without writing its report."]

    subprocess.run([sys.executable, "-m", "pytest", "--junitxml", results, *files], cwd=tmp_path, capture_output=True)
    assert sorted(report.problems(results, files)) == [
        "No test of tests/test_is_empty.py ran.",
        "test_b failed.",
        "test_c was skipped.",
        "test_d met an error.",
    ]


def test_a_part_is_made_afresh_only_if_its_sources_changed_or_its_making_was_interrupted(tmp_path):
    folder, made = tmp_path / "part", []

    def make():
        folder.mkdir()  # Which fails if anything of an earlier try is left.
        made.append(folder)

    def be_interrupted():
        folder.mkdir()
        raise KeyboardInterrupt

    for sources, times_made in [(["one"], 1), (["one"], 1), (["two"], 2)]:
        wine.keep_made(folder, sources, make)
        assert len(made) == times_made
    with pytest.raises(KeyboardInterrupt):
        wine.keep_made(folder, ["three"], be_interrupted)
    wine.keep_made(folder, ["three"], make)
    assert len(made) == 3
