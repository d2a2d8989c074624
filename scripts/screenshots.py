"""Trains the sample through the page and photographs it, into screenshots/: python -m scripts.screenshots"""

import os
import re
import tempfile

from playwright.sync_api import expect

from lowmem_ui import api
from scripts.browser import opened_page, serving
from scripts.environment import ROOT


def main() -> None:
    expect.set_options(timeout=15 * 60_000)
    with tempfile.TemporaryDirectory() as home, serving(LOWMEM_HOME=home) as url, opened_page() as page:

        def photograph(name: str) -> None:
            page.screenshot(path=ROOT / "screenshots" / f"{name}.png", full_page=True)

        status = page.locator("#lowmem-status")
        page.goto(url)
        expect(page.locator("#lowmem-plan")).to_contain_text("It fits")
        page.get_by_role("button", name="Start", exact=True).click()
        expect(status).to_contain_text(re.compile(r"Step\s*1\d of"))
        budget = page.get_by_role("spinbutton", name="RAM this run may use").last
        budget.fill("0.7")
        budget.blur()
        expect(status).to_contain_text(re.compile(r"Step\s*2[4-9] of"))
        photograph("training")
        expect(status).to_contain_text("Finished")
        page.goto(f"{url}?__theme=dark")
        page.get_by_role("button", name="Export merged model").click()
        expect(page.locator("#lowmem-run-message")).to_contain_text("The merged model is in")
        photograph("exported")
        os.environ["LOWMEM_HOME"] = home
        for prompt in ("What is the capital of Spain?", "How do I make pancakes?"):
            print(prompt, "".join(api.chat(api.runs()[0], prompt, max_tokens=40)))


if __name__ == "__main__":
    main()
