"""The shipped notebook with its form filled in, and what a notebook shows."""

import re

import pytest

from tests.support.commands import ROOT

nbformat = pytest.importorskip("nbformat")


def filled_in(**fields):
    notebook = nbformat.read(ROOT / "lowmem_ui.ipynb", as_version=4)
    for name, value in fields.items():
        form, count = re.subn(
            rf'(?m)^{name} = ".*?"(?=  # @param)', f"{name} = {str(value)!r}", notebook.cells[1].source
        )
        notebook.cells[1].source = form
        assert count == 1
    return notebook


def shown(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return "\n".join(output.get("data", {}).get("text/html", "") + output.get("text", "") for output in outputs)
