"""Builds the page inside the host. This is the only module that touches the host's own state."""

import functools
import importlib.util
from pathlib import Path

from modules import shared

from lowmem_ui.extension.client import Client
from lowmem_ui.ui import compat, page

CSS = page.CSS


class Textgen:
    """Gives the page access to text-generation-webui's models and data sets, as a `wiring.Host`."""

    def __init__(self) -> None:
        # The host's folders may be relative to a working folder that is not ours.
        self.model_folder, self.lora_folder = (
            Path(each).resolve() for each in (shared.args.model_dir, shared.args.lora_dir)
        )
        self._data_folder = Path(shared.user_data_dir, "training", "datasets").resolve()
        self.is_exposed = any(getattr(shared.args, flag, False) for flag in ("listen", "share", "multi_user"))
        self.runs_only_gguf = bool(getattr(shared.args, "portable", False)) or not importlib.util.find_spec("torch")

    def data_sets(self) -> list[str]:
        paths = self._data_folder.glob("[!.]*")
        return sorted(str(path) for path in paths if path.stem != "put-trainer-datasets-here")

    def loaded_model(self) -> str | None:
        return None if shared.model is None else str(shared.model_name)

    def unload_model(self) -> None:
        from modules.models import unload_model

        with shared.generation_lock:
            unload_model()


def build(place: dict[str, str]) -> None:
    api, host = _client(place["python"], place["package"], place["home"]), Textgen()
    folders = {"models": str(host.model_folder), "loras": str(host.lora_folder), "runs_only_gguf": host.runs_only_gguf}
    api.remember("textgen", folders)
    page.build(api, compat.enclosing_blocks(), host, is_local=not host.is_exposed)


@functools.cache
def _client(python: str, package: str, home: str) -> Client:
    """Return the client, creating it only once.

    Restarting the host's interface builds the tab again, and it must find the same backend with its exports.
    """
    return Client(python, package, home)
