"""lowmem_ui as a tab. `lowmem install-extension` copies this file into text-generation-webui.

An exception here would stop the host, so our code is only ever loaded inside a try block.
"""

import html
import importlib
import importlib.util
import json
import sys
import traceback
from pathlib import Path
from typing import Any

params = {"display_name": "Fine-tune", "is_tab": True}


def _place() -> dict[str, str]:
    return dict(json.loads(Path(__file__).with_name("lowmem.json").read_bytes()))


def _tab() -> Any:
    """Load our package by its path, and return its `extension.tab` module.

    The package's parent folder must stay off sys.path, or our libraries would shadow the host's.
    """
    if "lowmem_ui" not in sys.modules:
        spec = importlib.util.spec_from_file_location("lowmem_ui", Path(_place()["package"], "__init__.py"))
        assert spec and spec.loader
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules["lowmem_ui"] = package
    return importlib.import_module("lowmem_ui.extension.tab")


def custom_css() -> str:
    try:
        return str(_tab().CSS)
    except Exception:
        return ""


def ui() -> None:
    import gradio as gr

    try:
        _tab().build(_place())
    except Exception as error:
        traceback.print_exc()
        remedy = "If it was moved or reinstalled, run `lowmem install-extension` again and restart. Your runs are safe."
        gr.HTML(f"<p role='alert'>lowmem_ui could not start: {html.escape(str(error))}<br>{remedy}</p>")
