"""Every export can be reached, and Cancel tells the truth. Each test runs in a real browser, under both Gradios."""

import shutil
import zipfile

import pytest

from lowmem_ui import folders
from lowmem_ui.exports import ollama
from tests.support import programs
from tests.support.exports import export
from tests.support.pages import press, type_in
from tests.support.runs import copy_run, work

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow


@pytest.fixture
def run(run_template, home):
    work(finished := copy_run(run_template, folders.runs() / "mine"))
    return finished


def card(page, name):
    return page.locator("#lowmem-exports .lowmem-panel").filter(has=page.get_by_text(name, exact=True))


def test_each_of_ten_exports_can_be_reached_and_an_upload_is_cancelled_or_too_late(app, hub, page, run, tmp_path):
    oldest, listed = export(run.path, tmp_path / "elsewhere" / "oldest"), page.locator("#lowmem-exports")
    for _ in range(9):
        export(run.path, None, to="adapter")
    with app() as visit:
        visit()
        press(page, "Export", "tab")
        expect(listed.get_by_role("link", name="Download")).to_have_count(10)
        with page.expect_download() as download:
            card(page, "oldest").get_by_role("link").click()
        assert "oldest/model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

        listed.get_by_role("button", name="Upload").first.click()  # Nine more exports lie between it and the question.
        expect(page.get_by_role("button", name="Upload it")).to_be_in_viewport()
        press(page, "Upload oldest")
        expect(page.get_by_text("Upload oldest", exact=True)).to_be_in_viewport()
        type_in(page, "Repository", "me/mine")
        type_in(page, "Token that may write", hub.token)
        with hub.holding(lambda method, path: method == "PUT") as held:
            press(page, "Upload it")
            held.wait_for_request(page)
            press(page, "Cancel")
            expect(card(page, "oldest")).to_contain_text("Cancelled. This try published nothing")
        assert hub.repos["me/mine"]["files"] == {}

        press(page, "Upload oldest")
        expect(page.get_by_label("Repository").locator("visible=true")).to_have_value("")
        type_in(page, "Repository", "me/mine")
        with hub.holding(lambda method, path: "/commit/" in path) as held:
            press(page, "Upload it")
            held.wait_for_request(page)
            press(page, "Cancel")
            expect(listed).to_contain_text("It is too late to cancel")
        expect(card(page, "oldest")).to_contain_text(f"It is on the Hub: {hub.url}/me/mine")
        assert hub.repos["me/mine"]["private"]
        assert hub.repos["me/mine"]["files"]["model.safetensors"] == (oldest / "model.safetensors").read_bytes()

        (oldest / "my notes.txt").write_text("Mine.", encoding="utf-8")
        press(page, "Delete oldest")
        press(page, "Delete for good")
        expect(listed.get_by_role("link", name="Download")).to_have_count(9)
        assert [path.name for path in oldest.iterdir()] == ["my notes.txt"]

        page.get_by_label("The Hugging Face Hub", exact=True).check()
        type_in(page, "Repository", "me/other")
        type_in(page, "Token that may write", hub.token)
        press(page, "Start the export")
        expect(listed).to_contain_text("The check is starting")
        press(page, "Cancel")
        expect(card(page, "mine-merged")).to_contain_text("Cancelled. This try published nothing")
        assert (folders.exports() / "mine-merged" / "model.safetensors").exists()
        assert hub.repos["me/other"]["files"] == {}


@programs.needs_ollama
def test_an_export_goes_into_the_real_ollama_and_cancel_says_that_it_is_too_late(app, page, run, tmp_path, monkeypatch):
    export(run.path, folders.exports() / "my model", to="gguf")
    (slowed := tmp_path / "bin" / "ollama").parent.mkdir()
    wait = f'[ "$1" = create ] && while [ ! -e "{tmp_path}/go" ]; do sleep 0.1; done'
    slowed.write_text(f'#!/bin/sh\n{wait}\nexec "{shutil.which("ollama")}" "$@"\n', encoding="utf-8")
    slowed.chmod(0o755)
    monkeypatch.setenv("PATH", str(slowed.parent), prepend=":")
    (tmp_path / "store").mkdir()
    with programs.private_ollama(tmp_path / "store"), app() as visit:
        visit()
        press(page, "Export", "tab")
        press(page, "Add to Ollama: my model")
        expect(card(page, "my model")).to_contain_text("Adding it to Ollama")
        press(page, "Cancel")
        expect(page.locator("#lowmem-exports")).to_contain_text("It is too late to cancel")
        (tmp_path / "go").touch()
        expect(card(page, "my model")).to_contain_text("ollama run my-model")
        assert list(ollama._models()) == ["my-model:latest"]
