"""What the notebook and `launch` do only on Colab, in a real kernel with a stand-in for `google.colab`."""

import contextlib
import http.client
import json
import os
import re
import sys
from urllib.parse import urlsplit

import pytest

from lowmem_ui.runs.folder import RunFolder
from tests.support import colab, forking
from tests.support.commands import ROOT
from tests.support.hub import Hub
from tests.support.notebooks import filled_in, shown
from tests.support.runs import adapter_bytes

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Colab is Linux")]
_FORM_AND_INSTALL = slice(1, 3)


class Kernel:
    """A running kernel, on a machine whose /content and whose Drive are in `folder`."""

    def __init__(self, client, folder):
        self.client, self.content, self.drive = client, folder / "content", folder / "cloud"

    def run(self, source):
        """Run a cell, and return what it shows."""
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source.replace("/content", str(self.content))))
        self.client.execute_cell(cells[-1], len(cells) - 1)
        return shown(nbformat.v4.new_notebook(cells=cells[-1:]))

    def run_notebook(self, part=_FORM_AND_INSTALL, **fields):
        return "".join(self.run(cell.source) for cell in filled_in(**fields).cells[part] if cell.cell_type == "code")

    def refusal(self, **fields):
        with pytest.raises(nbclient.exceptions.CellExecutionError) as caught:
            self.run_notebook(slice(None), **fields)
        return caught.value.evalue


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The Hub of every process here. Its library reads the address on import, so forks need a parent of their own."""
    with Hub().serving() as hub, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            patch.delenv(name)
        hub.home = tmp_path_factory.mktemp("hf")
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(hub.home))
        with forking.serving() as (_, command):
            hub.fork_command = command("MODULE")[:-1]
            yield hub


@pytest.fixture
def start_kernel(hub, home, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for folder in ("content", "cloud/MyDrive", "kernels/colab"):
        (tmp_path / folder).mkdir(parents=True)
    spec = {"argv": colab.KERNEL, "display_name": "", "language": "python"}
    (tmp_path / "kernels/colab/kernel.json").write_text(json.dumps(spec), encoding="utf-8")

    def start(name="colab"):
        client = nbclient.NotebookClient(nbformat.v4.new_notebook(), kernel_name=name, shutdown_kernel="immediate")
        kernels.enter_context(client.setup_kernel(cwd=tmp_path / "content"))
        kernel = Kernel(client, tmp_path)
        kernel.run(f"import os; from tests.support import colab; colab.account.drive = {str(kernel.drive)!r}")
        kernel.run(f"from lowmem_ui import system; system.python_command = lambda name: [*{hub.fork_command}, name]")
        return kernel

    with contextlib.ExitStack() as kernels:
        yield start


def test_run_all_reads_a_gated_model_with_the_secret_and_leaves_a_backup_and_an_export_on_drive(
    start_kernel, hub, home, tiny_model, tmp_path
):
    hub.models["someone/gated"], hub.gated = tiny_model(), {"someone/gated"}
    kernel, fields = start_kernel(), {"MODEL": "someone/gated", "GOAL": "quick-test", "EXPORT": "adapter"}
    assert "someone/gated is gated" in kernel.refusal(**fields)

    (tmp_path / "secret").write_text(hub.token, encoding="utf-8")  # In a cell it would be stored with the notebook.
    kernel.run(f"colab.account.secret = Path({str(tmp_path / 'secret')!r}).read_text()")
    (tmp_path / "secret").unlink()
    html = kernel.run_notebook(slice(None), **fields)
    assert all(words in html for words in ("Finished", "Tuned", "the model that was trained"))
    backup = kernel.drive / "MyDrive/lowmem/my-run"
    assert adapter_bytes(RunFolder(backup)) == adapter_bytes(RunFolder(home / "runs/my-run"))
    assert backup.with_name("my-run-adapter").joinpath("adapter_model.safetensors").exists()

    assert hub.token not in nbformat.writes(kernel.client.nb) + kernel.run("print(globals())")
    files = [path for folder in (tmp_path, hub.home) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if hub.token.encode() in path.read_bytes()]


def test_drive_is_mounted_when_and_only_when_a_field_names_it(start_kernel):
    kernel, mounted = start_kernel(), {}
    wanted = {
        ("BACKUP", ""): False,
        ("BACKUP", "/content/my-run"): False,
        ("DATA", "/content/drivers.jsonl"): False,
        ("SOURCE", "/content/drive/MyDrive/lowmem_ui"): True,
        ("MODEL", "/content/drive/MyDrive/model"): True,
        ("DATA", '"/content/drive/MyDrive/chats.jsonl"'): True,
        ("BACKUP", " /content/drive/MyDrive/my-run"): True,
        ("BACKUP", "drive/MyDrive/my-run"): True,  # Colab's working folder is /content.
    }
    for name, value in wanted:
        kernel.run_notebook(**{"BACKUP": "", name: value})
        mounted[name, value] = (kernel.content / "drive").exists()
        (kernel.content / "drive").unlink(missing_ok=True)
    assert mounted == wanted


@pytest.mark.parametrize(
    ("name", "failure", "words"),
    [
        ("colab", "colab.MessageError('no credentials')", r"not mounted \(no credentials\).*allow.*BACKUP"),
        ("colab", "ValueError('mount failed')", r"not mounted \(mount failed\).*again.*BACKUP"),
        ("python3", "None", "This is not Colab.*Change BACKUP"),  # It has a /content, as many a container does.
    ],
    ids=["refused", "failed", "not Colab"],
)
def test_without_drive_the_notebook_stops_says_why_and_writes_nothing(name, failure, words, start_kernel, home):
    kernel = start_kernel(name)
    kernel.run(f"colab.account.mount_failure = {failure}")
    assert re.search(words, kernel.refusal())
    assert not [*kernel.content.iterdir(), *home.glob("*")]


def test_a_secret_that_cannot_be_read_stops_nothing_and_one_that_exists_says_how_to_grant_it(start_kernel):
    kernel = start_kernel()
    assert kernel.run_notebook() == ""
    for failure in ("NotebookAccessError", "TimeoutException"):
        kernel.run(f"colab.account.secret_failure = colab.{failure}()")
        assert "Notebook access" in kernel.run_notebook()


def test_a_changed_secret_is_taken_up_but_never_replaces_a_token_that_the_user_set(start_kernel):
    kernel = start_kernel()
    for change, token in [
        ("colab.account.secret = 'hf_mistyped'", "hf_mistyped"),
        ("colab.account.secret = 'hf_corrected'", "hf_corrected"),
        ("os.environ['HF_TOKEN'] = 'hf_own'", "hf_own"),
    ]:
        kernel.run(change)
        kernel.run_notebook()
        assert kernel.run("print(os.environ['HF_TOKEN'], end='')") == token


def test_launch_frames_a_live_page_through_colabs_proxy_and_opens_no_public_link(start_kernel, page):
    kernel = start_kernel()
    kernel.run("import gradio, unittest.mock; tunnel = gradio.networking.setup_tunnel = unittest.mock.Mock()")
    kernel.run("tunnel.side_effect = OSError")
    assert kernel.run("import lowmem_ui; lowmem_ui.launch()") == ""
    (script,) = [output.data["application/javascript"] for output in kernel.client.nb.cells[-1].outputs]
    assert kernel.run("print(tunnel.called, end='')") == "False"

    port = int(kernel.run("print(lowmem_ui.notebook._pages[0].server_port)"))
    page.route(f"**{colab.CELL_OUTPUT}", lambda route: route.continue_())
    for names_public_host in (False, True):  # Colab does not document whether it sends X-Forwarded-Host.
        with colab.proxy_to(port, names_public_host=names_public_host) as url:
            # Colab shows a cell's output on another site than the proxy's.
            page.goto(f"http://localhost:{urlsplit(url).port}{colab.CELL_OUTPUT}")
            page.evaluate(
                """urls => {
                    window.google = {colab: {kernel: {accessAllowed: true, proxyPort: async port => urls[port]}}};
                    window.element = document.body;
                }""",
                {str(port): url},
            )
            page.evaluate(script)
            frame = page.frame_locator("body > iframe")
            expect(frame.locator("#lowmem-gauge")).to_contain_text(re.compile(r"RAM.*\d [MG]B"), timeout=60_000)
            expect(frame.locator("#lowmem-plan")).not_to_contain_text("Working", timeout=60_000)


def test_outside_colab_the_page_refuses_the_host_of_such_a_proxy(start_kernel):
    def status_of(url):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
            connection.request("GET", "/")
            return connection.getresponse().status

    url = re.search(r'<iframe src="(.*?)"', start_kernel("python3").run("import lowmem_ui; lowmem_ui.launch()"))[1]
    with colab.proxy_to(urlsplit(url).port) as proxied:
        assert (status_of(url), status_of(proxied)) == (200, 403)
