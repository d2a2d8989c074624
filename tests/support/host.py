"""A stand-in for text-generation-webui that keeps its way of loading an extension. It runs under the host's Gradio.

python host.py HOST_FOLDER PORT [--portable]. Each line on its input restarts the interface.
"""

import importlib.util
import sys
import threading
import types
from pathlib import Path

import gradio as gr

user_data = Path(sys.argv[1], "user_data")
flags = types.SimpleNamespace(
    model_dir=user_data / "weights", lora_dir=user_data / "loras", portable="--portable" in sys.argv
)
shared = types.SimpleNamespace(args=flags, user_data_dir=user_data, generation_lock=threading.Lock())
shared.model, shared.model_name = object(), "Big-Model.gguf"


def unload_model():
    assert shared.generation_lock.locked()
    shared.model = None


sys.modules["modules"] = types.SimpleNamespace(shared=shared)
sys.modules["modules.models"] = types.SimpleNamespace(unload_model=unload_model)
while True:
    spec = importlib.util.spec_from_file_location("user_ext_lowmem_ui", user_data / "extensions/lowmem_ui/script.py")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    with gr.Blocks(
        css=extension.custom_css(), analytics_enabled=False, theme=gr.themes.Base(font=["sans-serif"])
    ) as blocks:
        with gr.Tab("Text generation"):
            gr.Button("Generate").click(lambda: "The host still answers", None, gr.HTML())
        with gr.Tab(extension.params["display_name"]):
            extension.ui()
    blocks.queue().launch(server_name="127.0.0.1", server_port=int(sys.argv[2]), prevent_thread_lock=True, quiet=True)
    print("ready", flush=True)
    if not sys.stdin.readline():
        break
    blocks.close(verbose=False)
