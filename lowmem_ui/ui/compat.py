"""Every reach into the internals of Gradio. tests/ui/test_gradio_compat.py holds each to its contract."""

import re
from typing import Any

import gradio as gr
from gradio.context import Context

# The routes by which Gradio serves files from this machine, and fetches from others.
FILE_ROUTE = re.compile(r"/gradio_api/(file|proxy)[=/]")


def enclosing_blocks() -> Any:
    """The Blocks that are being built. A host does not hand its own to an extension."""
    return Context.root_block


def add_route(blocks: Any, route: Any) -> None:
    """Put a route ahead of Gradio's own, one of which matches any path. The app exists only once it is launched."""
    if route not in (routes := blocks.app.router.routes):
        routes.insert(0, route)


def as_typed(component: Any, value: Any) -> Any:
    """An untouched text box is None in one release of Gradio and empty in another."""
    return "" if value is None and isinstance(component, gr.Textbox) else value
