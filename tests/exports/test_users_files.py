"""An export replaces nothing of the user's unasked, and shares nothing of theirs."""

import json
import os
import shutil
import subprocess
import zipfile
from io import BytesIO

import pytest

from lowmem_ui import api
from lowmem_ui.api import for_page
from lowmem_ui.errors import NeedsConsent
from lowmem_ui.exports import ollama
from tests.support import programs
from tests.support.commands import lowmem
from tests.support.exports import export, our_adapter
from tests.support.hub import Hub
from tests.support.programs import needs_ollama


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return our_adapter(tiny_model(), tmp_path_factory.mktemp("things") / "adapter")


def append(name):
    def change(folder):
        with (folder / name).open("ab") as file:
            file.write(b"\n# Mine")
        os.utime(folder / name, (2e9, 2e9))

    return change


WORK = {
    "your .git": lambda folder: (folder / ".git").mkdir(),
    "your .env": lambda folder: (folder / ".env").write_bytes(b"HF_TOKEN=secret"),
    "your changes to Modelfile": append("Modelfile"),
    "your changes to README.md": append("README.md"),
    "your changes to adapter-Q8_0.gguf": append("adapter-Q8_0.gguf"),
}


@pytest.fixture(scope="module")
def gguf(adapter, tmp_path_factory):
    return export(adapter, tmp_path_factory.mktemp("gguf") / "out", to="gguf")


@pytest.mark.parametrize("is_of_format_1", [False, True])
@pytest.mark.parametrize("work", WORK)
def test_overwriting_is_refused_for_anything_that_the_user_added_or_edited(
    work, is_of_format_1, adapter, gguf, tmp_path
):
    folder = shutil.copytree(gguf, tmp_path / "out")
    if is_of_format_1:
        record = json.loads((folder / "export.json").read_bytes())
        del record["signatures"], record["source"]
        (folder / "export.json").write_text(json.dumps(record), encoding="utf-8")
    (folder / ".DS_Store").touch()
    (folder / ".ipynb_checkpoints").mkdir()
    (folder / ".ipynb_checkpoints" / "README-checkpoint.md").touch()
    assert for_page.export_plan(adapter, folder, overwrite=True)
    WORK[work](folder)
    with pytest.raises(api.InputError, match=f"also holds {work}"):
        export(adapter, folder, overwrite=True)


def test_an_export_that_was_only_copied_can_be_overwritten(adapter, gguf, tmp_path):
    folder = shutil.copytree(gguf, tmp_path / "out", copy_function=shutil.copyfile)
    os.utime(folder / "export.json", (0, 0))
    assert not list(export(adapter, folder, to="adapter", overwrite=True).glob("*.gguf"))


@pytest.mark.parametrize("way", ["zip", pytest.param("push", marks=pytest.mark.slow)])
def test_only_our_own_files_are_shared_and_none_names_a_private_path(way, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "ann's models" / "tiny")
    settings = json.loads((base / "tokenizer_config.json").read_bytes())
    settings |= {"name_or_path": str(base), "extra_special_tokens": ["/think"]}
    (base / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    folder = export(our_adapter(base, tmp_path / "adapter"), tmp_path / "out", to="adapter")
    remarks = {"dataset": "/home/ann's models/a.json", "train_files": ["C:\\ann's models\\a.json"]}
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | remarks), encoding="utf-8")
    ours = {path.name for path in folder.iterdir()}
    for name in (".env", ".git/config", "notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"secret")
    if way == "zip":
        with zipfile.ZipFile(BytesIO(b"".join(for_page.archive(folder)))) as archive:
            shared = {name.removeprefix("out/"): archive.read(name) for name in archive.namelist()}
    else:
        with Hub().serving() as hub:
            lowmem(
                "push", folder, "me/a", env={"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token, "HF_HUB_DISABLE_XET": "1"}
            )
        shared = hub.repos["me/a"]["files"]
    assert set(shared) == ours
    assert not [name for name, content in shared.items() if b"ann's models" in content]
    assert b'"/think"' in shared["tokenizer_config.json"]
    assert json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(base)

    (received := tmp_path / "received").mkdir()
    for name, content in shared.items():
        (received / name).write_bytes(content)
    assert export(received, tmp_path / "merged", base=str(tiny_model()), check=True)["check"]["agreement"] > 0.97


def test_an_export_whose_weights_were_renamed_is_not_shared_without_them(gguf, tmp_path):
    folder = shutil.copytree(gguf, tmp_path / "out")
    (folder / "README.md").unlink()
    assert next(for_page.archive(folder))
    (folder / "adapter-Q8_0.gguf").rename(folder / "Captain.gguf")
    for share in (for_page.archive, lambda folder: api.push(folder, "me/a", token="unused")):
        with pytest.raises(api.InputError, match=r"adapter-Q8_0\.gguf is gone"):
            share(folder)


def test_names_in_other_scripts_stay_apart():
    assert [ollama.name_for(f"{name}-q8_0") for name in ("мама", "папа", "Zoë")] == [
        "mama-q8-0",
        "papa-q8-0",
        "zoe-q8-0",
    ]


@needs_ollama
@pytest.mark.slow
def test_a_model_in_ollama_is_replaced_only_by_its_own_run_or_on_request(adapter, tiny_model, tmp_path):
    other = our_adapter(tiny_model("qwen2"), tmp_path / "other")
    (tmp_path / "ollama").mkdir()
    with programs.private_ollama(tmp_path / "ollama"):
        export(adapter, tmp_path / "first", to="gguf", ollama="mine")
        export(adapter, tmp_path / "again", to="gguf", gguf_type="f16", ollama="mine")
        before = ollama._models()
        for name in ("mine", "MINE:latest", "library/mine"):
            with pytest.raises(NeedsConsent, match=f"already has a model called {name}"):
                export(other, tmp_path / "second", to="gguf", ollama=name)
        assert not (tmp_path / "second").exists()
        assert ollama.add(export(other, tmp_path / "a" / "mine", to="gguf"), None) == "mine-2"
        assert before.items() < ollama._models().items()

        subprocess.run(["ollama", "cp", "mine-2", "mine"], check=True)  # The user puts another model under the name.
        with pytest.raises(NeedsConsent):
            export(adapter, tmp_path / "third", to="gguf", ollama="mine")
        export(adapter, tmp_path / "third", to="gguf", gguf_type="f16", ollama="mine", overwrite=True)
        assert ollama._models()["mine:latest"] == before["mine:latest"]
