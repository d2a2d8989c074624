import shutil
import socket
import subprocess
import sys
import venv

import pytest

from scripts import repair, supported
from tests.support import indexes
from tests.support.checkouts import Checkout


@pytest.fixture(scope="session")
def index_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexes")
    indexes.write_indexes(folder)
    return folder


@pytest.fixture
def index(index_folder):
    with indexes.serving(index_folder) as server:
        yield server


@pytest.fixture
def closed_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A Python with no libraries, as a new user has."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=sys.platform != "win32")
    return repair.python_of(folder)


@pytest.fixture
def new_checkout(tmp_path, bare_python, index):
    checkout = Checkout(tmp_path, bare_python, index.url)
    try:
        supported.require_short_path(checkout.root)
    except supported.Unsupported:
        pytest.skip("the temporary folder lies too deep for a Windows without long paths")
    return checkout


@pytest.fixture(scope="session")
def venv_with_pip(tmp_path_factory, index_folder):
    folder = tmp_path_factory.mktemp("with-pip")
    venv.create(folder, symlinks=sys.platform != "win32")
    (wheel,) = (index_folder / "pypi" / "pip").iterdir()
    command = [sys.executable, "-m", "pip", "--python", repair.python_of(folder), "install", "--no-index", wheel]
    subprocess.run(command, env=indexes.isolated("http://127.0.0.1"), check=True, capture_output=True)
    return folder


@pytest.fixture
def checkout(new_checkout, venv_with_pip):
    """One whose .venv already has a recent pip, which spares each test the slowest part of an install."""
    shutil.copytree(venv_with_pip, new_checkout.venv, symlinks=True)
    return new_checkout
