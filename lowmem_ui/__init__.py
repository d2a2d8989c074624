"""Fine-tune language models that are larger than your memory. The public API is `lowmem_ui.api`.

text-generation-webui's Python loads this file too, without our dependencies, so it imports nothing at the top.
"""

__all__ = ["launch"]


def launch(*, share: bool = False, password: str | None = None, port: int | None = None, height: int = 900) -> None:
    """Show the page in a notebook cell, and return at once. `share` adds a public link, behind a password."""
    from lowmem_ui import notebook

    notebook.show_page(share=share, password=password, port=port, height=height)
