"""The page, in a real browser."""

import re

import pytest
import torch
import transformers

from lowmem_ui import api
from tests.support import stock
from tests.support.runs import write_data

browsers = pytest.importorskip("scripts.browser")
expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.skipif(not browsers.find_chromium(), reason="needs Chromium on PATH, or its path in CHROMIUM")
SLOW = {"timeout": 180_000}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWMEM_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    for run in api.runs():
        api.stop(run, force=True)


@pytest.fixture
def page(home):
    with browsers.opened_page() as opened:
        yield opened


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click(**SLOW)


@pytest.mark.slow
def test_from_the_empty_page_to_a_merged_model(page, home, tiny_model, tmp_path):
    status = page.locator("#lowmem-status")
    with browsers.serving(HF_HUB_OFFLINE="1") as url:
        page.goto(url)
        expect(status).to_contain_text("No run yet")
        expect(page.locator("#lowmem-gauge")).to_contain_text(re.compile(r"RAM\s*Ours \d+ MB.* free of"))
        expect(page.get_by_label("Data", exact=False)).to_have_value(re.compile(r"captain\.jsonl$"))

        page.get_by_label("Model").fill("<img src=x onerror=alert(1)>.gguf")
        press(page, "Start")
        expect(page.locator("#lowmem-start-message")).to_contain_text(
            "<img src=x onerror=alert(1)>.gguf is a GGUF", **SLOW
        )

        page.get_by_label("Model").fill(str(tiny_model()))
        with page.expect_file_chooser() as chooser:
            press(page, "Choose a data file")
        chooser.value.set_files(write_data(tmp_path / "mine.json", 160))
        expect(page.locator("#lowmem-plan")).to_contain_text("It fits", **SLOW)
        page.get_by_role("button", name="Start", exact=True).dblclick()
        expect(status).to_contain_text(re.compile(r"Step\s*[1-9]\d* of 76"), **SLOW)
        expect(status.locator("polyline.lowmem-training")).to_have_attribute("points", re.compile(r"\d"))
        (run,) = api.runs()
        worker = api.status(run)["worker_pid"]

        page.get_by_role("slider", name="RAM this run may use").last.press("Home")
        page.get_by_role("slider", name="RAM this run may use").last.dispatch_event("pointerup")
        expect(status).to_contain_text("The budget is now 100 MB of RAM", **SLOW)
        expect(status).to_contain_text("Waiting")

    with browsers.serving(HF_HUB_OFFLINE="1") as url:  # The app itself has been closed and started again.
        page.goto(url)
        expect(status).to_contain_text("Waiting")
        assert api.status(run)["worker_pid"] == worker
        press(page, "Start")
        expect(page.locator("#lowmem-start-message")).to_contain_text("is still training")
        press(page, "Stop")
        expect(status).to_contain_text("Stopped", **SLOW)
        api.limit(run, ram="auto")
        press(page, "Resume")
        expect(status).to_contain_text("Finished", **SLOW)
        press(page, "Export merged model")
        expect(page.locator("#lowmem-run-message")).to_contain_text("The merged model is in", **SLOW)
        folder = page.locator("#lowmem-run-message").inner_text().split(" is in ")[1].strip()

    input_ids = torch.arange(3, 23)[None]
    with torch.no_grad():
        merged = transformers.AutoModelForCausalLM.from_pretrained(folder)(input_ids).logits
        tuned = stock.load_tuned(tiny_model(), api.status(run)["adapter"])(input_ids).logits
        assert (
            stock.distance(merged, tuned)
            < 1e-4
            < 0.05
            < stock.distance(stock.load_base(tiny_model())(input_ids).logits, tuned)
        )
