"""Installs the extension: a script that loads our package in place, and a file that names our interpreter."""

import json
import sys
from pathlib import Path

from lowmem_ui import folders, remembered, system
from lowmem_ui.errors import InputError


def install_extension(host_folder: folders.PathLike) -> Path:
    host = folders.typed_path(host_folder)
    # A portable build keeps its code in app/, beside user_data/. With --user-data-dir, that folder itself is given.
    places = [host / "user_data", host if (host / "models").is_dir() else host.parent / "user_data"]
    user_data = next(filter(Path.is_dir, places), host)
    if not (user_data / "models").is_dir() and not (user_data.parent / "server.py").exists():
        raise InputError(f"{host} is not text-generation-webui's folder. Give the one that holds user_data.")
    folder = user_data / "extensions" / "lowmem_ui"
    folder.mkdir(parents=True, exist_ok=True)
    place = {"python": sys.executable, "package": str(Path(__file__).parents[1]), "home": str(folders.home())}
    system.write_file(folder / "lowmem.json", json.dumps(place, indent=2).encode())
    system.write_file(folder / "script.py", Path(__file__).with_name("script.py").read_bytes())
    # This is a guess, which the tab replaces from the host's flags when it first loads.
    is_portable = (user_data.parent / "app" / "server.py").exists()
    remembered.write(
        "textgen",
        {"models": str(user_data / "models"), "loras": str(user_data / "loras"), "runs_only_gguf": is_portable},
    )
    return folder
