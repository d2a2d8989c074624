"""All use of Gradio's internals. tests/ui/test_gradio_compat.py checks that each still behaves as expected."""

import re
from typing import Any

import gradio as gr
from gradio.context import Context

# The routes by which Gradio serves files from this machine, and fetches from others.
FILE_ROUTE = re.compile(r"/gradio_api/(file|proxy)[=/]")


def enclosing_blocks() -> Any:
    """Return the Blocks that are being built, since a host does not pass its own to an extension."""
    return Context.root_block


def add_route(blocks: Any, route: Any) -> None:
    """Insert a route ahead of Gradio's own, one of which matches any path. The Blocks must be launched already."""
    if route not in (routes := blocks.app.router.routes):
        routes.insert(0, route)


def as_typed(component: Any, value: Any) -> Any:
    """Return a component's value, with an untouched text box as an empty string. One Gradio release gives None."""
    return "" if value is None and isinstance(component, gr.Textbox) else value
