"""Serves the page by itself, outside any host program."""

from __future__ import annotations

import os
import secrets
import socket
import sys
import urllib.request
from typing import TYPE_CHECKING, Any

import gradio as gr
from starlette.middleware import Middleware

from lowmem_ui.errors import InputError
from lowmem_ui.ui import page
from lowmem_ui.ui.guard import LOOPBACK, Guard

if TYPE_CHECKING:
    from lowmem_ui.api.page_protocol import PageApi

_FIRST_PORT, _PORTS_TRIED = 7860, 100
_LET_PARTS_STICK = ".gradio-container { overflow: clip !important; }"


def start(
    api: PageApi,
    *,
    port: int | None = None,
    listen: str | None = None,
    share: bool = False,
    password: str | None = None,
    inline_height: int | None = None,
) -> tuple[Any, str]:
    """Serve the page on a thread, and return the Blocks and the URL. `inline_height` also shows it in a notebook."""
    address = listen or LOOPBACK[0]
    is_exposed = share or address not in LOOPBACK
    if is_exposed and not password:
        raise InputError(
            "Whoever reaches the page can read and delete files as you, so sharing it or listening on another "
            "address needs a password. Give --password, or set LOWMEM_PASSWORD."
        )
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    _bypass_proxy(address)
    with gr.Blocks(title="lowmem_ui", analytics_enabled=False, fill_width=True, delete_cache=(3600, 3600)) as blocks:
        page.build(api, blocks, is_local=not is_exposed)
    # System fonts, so that the page asks no other site for anything.
    theme = gr.themes.Default(
        primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    )
    guard = Middleware(Guard, any_host=is_exposed or "google.colab" in sys.modules, may_be_framed=bool(inline_height))
    _, url, public_url = blocks.launch(
        server_name=address,
        server_port=_free_port(address, port or _FIRST_PORT),
        share=share,
        auth=(lambda _, given: secrets.compare_digest(given.encode(), password.encode())) if password else None,
        auth_message="Give any user name, and the password that the app was started with.",
        app_kwargs={"middleware": [guard]},
        inline=bool(inline_height),
        height=inline_height or 500,
        theme=theme,
        css=page.CSS + _LET_PARTS_STICK,
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        prevent_thread_lock=True,
        quiet=True,
    )
    return blocks, public_url or url


def _bypass_proxy(address: str) -> None:
    """Add the loopback addresses and `address` to no_proxy.

    Gradio calls its own server as it starts, and would do so through a system proxy, whose exceptions it overlooks.
    """
    proxies = urllib.request.getproxies()
    if proxies and (exceptions := proxies.pop("no", "")) != "*":
        for scheme, url in proxies.items():  # With no_proxy alone set, the system's proxy would no longer be seen.
            os.environ.setdefault(f"{scheme}_proxy", url)
        os.environ["no_proxy"] = ",".join(filter(None, [exceptions, *LOOPBACK, address]))


def _free_port(address: str, first: int) -> int:
    for port in range(first, min(first + _PORTS_TRIED, 2**16)):
        try:
            socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
        except OSError:
            continue
        return port
    raise InputError(f"No port from {first} on is free at {address}. Check --listen, or give another --port.")
