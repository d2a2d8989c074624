"""What models/hub_compat.py relies on. A failure here names the internal that huggingface_hub has moved."""

import contextlib
import io
from types import SimpleNamespace

import huggingface_hub as hf
import pytest
from huggingface_hub import file_download

from lowmem_ui.models import hub_compat, transfer


def test_huggingface_hub_finds_a_file_that_we_have_put_into_its_cache_layout(tmp_path):
    snapshot = (
        tmp_path / file_download.repo_folder_name(repo_id="someone/tiny", repo_type="model") / "snapshots" / ("c" * 40)
    )
    blob = hub_compat.blob_of(snapshot, "d" * 64)
    for folder in (snapshot, blob.parent):
        folder.mkdir(parents=True)
    blob.write_bytes(b"weights")
    try:
        transfer.link(blob, snapshot / "model.safetensors")
    except OSError:
        pytest.skip("this system allows no links")
    (repo,) = hf.scan_cache_dir(tmp_path).repos
    assert (repo.repo_id, repo.size_on_disk) == (hub_compat.model_name(snapshot), 7)
    assert repo.repo_path.samefile(hub_compat.model_folder(snapshot))
    found = hf.try_to_load_from_cache("someone/tiny", "model.safetensors", tmp_path, snapshot.name)
    assert [str(path) for path in hub_compat.weight_files(tmp_path, "someone/tiny")] == [found]


def test_huggingface_hubs_headers_carry_the_users_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(hf.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert hub_compat.build_hf_headers()["authorization"] == "Bearer hf_secret"


def test_huggingface_hubs_http_get_reports_a_short_download_in_the_words_that_we_look_for(monkeypatch):
    response = SimpleNamespace(status_code=200, headers={}, iter_bytes=lambda **_: iter([b"short"]))
    monkeypatch.setattr(file_download, "http_stream_backoff", lambda **_: contextlib.nullcontext(response))
    monkeypatch.setattr(file_download, "hf_raise_for_status", lambda _: None)
    with hub_compat.disable_progress_bars(), pytest.raises(OSError) as error:
        file_download.http_get("http://127.0.0.1/file", io.BytesIO(), expected_size=99)
    assert hub_compat.is_cut_short(error.value)
