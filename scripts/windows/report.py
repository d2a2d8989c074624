"""Judges pytest's report. Its exit code is not enough, since that is also 0 when every test was skipped."""

from pathlib import Path
from xml.etree import ElementTree

_OUTCOMES = {"failure": "failed", "error": "met an error", "skipped": "was skipped"}


def problems(report: Path, test_files: list[str]) -> list[str]:
    """A sentence for each test in a JUnit report that did not pass, and for each file of which no test ran."""
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return ["pytest ended without writing its report."]
    found = [f"{case.get('name')} {words}." for case in cases for tag, words in _OUTCOMES.items() if case.findall(tag)]
    modules = {case.get("classname") for case in cases}
    absent = (file for file in test_files if file.removesuffix(".py").replace("/", ".") not in modules)
    return found + [f"No test of {file} ran." for file in absent]
