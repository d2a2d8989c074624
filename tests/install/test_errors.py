"""An install that fails names its real cause."""

import errno
import json
import os
import shutil
import ssl
import subprocess
import sys

import pytest

from scripts import pip_calls
from scripts.pip_calls import Cause
from tests.support import indexes
from tests.support.stub_wheels import write_wheel


@pytest.fixture
def cause_with(new_checkout, tmp_path, monkeypatch):
    """Runs the real pip with our pins, under which it ends nearly every failure with "ResolutionImpossible"."""

    def install(*arguments, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", new_checkout.settings | settings)
            usual = ["--target", str(tmp_path / "target"), "--constraint", "scripts/tested-versions.txt"]
            with pytest.raises(pip_calls.Failed) as failure:
                pip_calls.install(sys.executable, *usual, *(arguments or ["filelock"]), cwd=new_checkout.root)
        return failure.value.cause

    return install


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme", "cause"),
    [
        ("PIP_INDEX_URL", "http", Cause.NETWORK),
        ("HTTPS_PROXY", "http", Cause.PROXY),
        ("HTTPS_PROXY", "socks5", Cause.SOCKS),
        ("ALL_PROXY", "socks", Cause.SOCKS),
    ],
)
def test_no_network_is_told_from_a_proxy(name, scheme, cause, cause_with, closed_address, new_checkout):
    (new_checkout.tools / "socks.py").write_text("raise ImportError", "ascii")  # A new .venv has no PySocks.
    settings = {"NO_PROXY": "", "PIP_INDEX_URL": f"https://{closed_address}", name: f"{scheme}://{closed_address}"}
    assert cause_with(**settings) is cause


@pytest.mark.slow
def test_a_certificate_that_is_not_trusted_is_named(cause_with, index_folder, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with indexes.serving(index_folder, tls) as server:
        assert cause_with(PIP_INDEX_URL=f"{server.url}/pypi") is Cause.CERTIFICATE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (errno.ENOSPC, Cause.DISK),
        (errno.EACCES, Cause.HELD),
        (errno.ENAMETOOLONG, Cause.LONG_PATH),
        (errno.EIO, Cause.UNKNOWN),
    ],
)
def test_a_file_that_cannot_be_written_is_not_blamed_on_the_network(number, cause, cause_with):
    assert cause_with(FAIL_WRITING=json.dumps(["stub_filelock/second.py", number])) is cause


@pytest.mark.slow
def test_a_conflict_a_missing_build_and_a_refusal_are_told_apart(cause_with, index, tmp_path):
    (pinned,) = (str(pin.specifier).removeprefix("==") for pin in indexes.PINS if pin.name == "filelock")
    wheel = write_wheel(tmp_path, "fussy", "1.0", requires=["filelock<3"])
    assert cause_with(str(wheel)) is Cause.CONFLICT
    assert cause_with("torch", "--index-url", f"{index.url}/whl/cu126") is Cause.NO_BUILD  # Its filelock lags.
    write_wheel(tmp_path / "mac", "filelock", pinned, platform="macosx_14_0_arm64")
    assert cause_with("filelock", "--no-index", "--find-links", str(tmp_path / "mac")) is Cause.NO_BUILD
    index.refuses = "/pypi"
    assert cause_with() is Cause.REFUSED


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("[WinError 32] Der Prozess kann nicht auf die Datei zugreifen: 'torch\\lib\\c10.dll'", Cause.HELD),
        ("[WinError 5] Accès refusé: 'torch\\lib\\c10.dll'", Cause.HELD),
        ("[WinError 112] Espacio en disco insuficiente", Cause.DISK),
        ("[WinError 206] Der Dateiname oder die Erweiterung ist zu lang", Cause.LONG_PATH),
        ("[Errno 2] No such file\nHINT: ... https://pip.pypa.io/warnings/enable-long-paths", Cause.LONG_PATH),
    ],
)
def test_windows_errors_are_known_in_any_language_and_outrank_a_retry_that_succeeded(error, cause):
    retry = "WARNING: Retrying (Retry(total=4)) after connection broken by 'ReadTimeoutError()': /simple/torch/"
    assert pip_calls.cause_of(f"{retry}\nERROR: Could not install packages due to an OSError: {error}") is cause


def test_a_folder_that_cannot_be_written_gets_a_sentence(new_checkout):
    (new_checkout.root / ".venv.lock").mkdir()
    said = new_checkout.fail()
    assert Cause.HELD.value in said and "Traceback" not in said
