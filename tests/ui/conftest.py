import os

import pytest

from lowmem_ui import api, system

_PATIENCE_MS = 400_000


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWMEM_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    for run in api.runs():
        api.stop(run, force=True)


@pytest.fixture
def page(home):
    """A browser tab that fails its test if it asks any other machine for anything, or runs a user's markup."""
    browsers = pytest.importorskip("scripts.browser")
    if not browsers.find_chromium():
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=_PATIENCE_MS)
    with browsers.opened_page() as opened:
        opened.set_default_timeout(_PATIENCE_MS)
        opened.outside, opened.asked_by_host, dialogs = [], (), []
        opened.route(
            lambda url: "//127.0.0.1:" not in url,
            lambda route: (opened.outside.append(route.request.url), route.abort()),
        )
        opened.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield opened
        assert not dialogs
        assert not [url for url in opened.outside if not url.startswith(opened.asked_by_host)]


@pytest.fixture
def quick_app(tmp_path_factory, monkeypatch):
    """An app that the test starts forks its jobs and workers, as the tests themselves do."""
    folder, command = tmp_path_factory.mktemp("quick"), system.python_command("MODULE")
    lines = [
        "import sys",
        "if sys.orig_argv[1:3] == ['-m', 'lowmem_ui']:",
        "    from lowmem_ui import system",
        f"    system.python_command = lambda module: [*{command[:-1]!r}, module]",
    ]
    (folder / "sitecustomize.py").write_text("\n".join(lines), encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
