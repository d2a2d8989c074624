"""The page as a program of its own."""

from typing import Any

import gradio as gr

from lowmem_ui.ui import page


def serve(api: Any, *, port: int | None, open_browser: bool) -> None:
    with gr.Blocks(title="lowmem_ui", analytics_enabled=False) as blocks:
        page.build(api, blocks)
    # System fonts, so that the page asks no other site for anything.
    theme = gr.themes.Default(
        primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    )
    _, url, _ = blocks.launch(
        server_name="127.0.0.1",
        server_port=port,
        inbrowser=open_browser,
        share=False,
        theme=theme,
        css=page.CSS,
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        prevent_thread_lock=True,
        quiet=True,
    )
    print(f"The page is at {url}\nCtrl-C closes it. Runs go on without it.", flush=True)
    blocks.block_thread()
