"""The page in the system's own Chromium, for the tests and the screenshots."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright

from scripts.environment import ROOT

_NO_BACKGROUND_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def find_chromium() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def serving(*flags: str, **environment: str) -> Iterator[str]:
    """Start the app as a user does, and give its address."""
    command = [sys.executable, "app.py", "--no-browser", *flags]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, encoding="utf-8"
    ) as app:
        assert app.stdout
        try:
            yield next(line.split()[-1] for line in app.stdout if line.startswith("The page is at"))
        finally:
            app.terminate()


@contextlib.contextmanager
def opened_page() -> Iterator[Page]:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=_NO_BACKGROUND_TRAFFIC) as browser,
    ):
        yield browser.new_page(viewport={"width": 1280, "height": 900})
