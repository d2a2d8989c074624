"""The real command against a stand-in for the Hub."""

import shutil
import socket

import pytest

from tests.support.commands import json_of, lowmem
from tests.support.hub import Hub
from tests.support.runs import write_data


@pytest.fixture
def hub():
    with Hub().serving() as server:
        yield server


@pytest.fixture
def client(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}


def closed_port_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.slow
def test_only_needed_files_are_fetched_a_broken_download_resumes_and_then_no_network_is_needed(
    hub, client, tiny_model, tmp_path
):
    folder = hub.models["someone/tiny"] = shutil.copytree(tiny_model(vocab_size=50_000), tmp_path / "published")
    (folder / "pytorch_model.bin").write_bytes(b"unused")
    size = (folder / "model.safetensors").stat().st_size
    arguments = ["--model", "someone/tiny", "--data", write_data(tmp_path / "data.json"), "--max-steps", 1, "--vram", 0]

    def weight_downloads():
        return [(first, count) for name, first, count in hub.sent if name == "model.safetensors" and count > 200_000]

    assert json_of("plan", *arguments, env=client)["download_bytes"] == pytest.approx(size, rel=0.01)
    assert weight_downloads() == []

    hub.fails_after = 22 * 2**20
    failure = lowmem("train", *arguments, "--run", tmp_path / "run", env=client, expect=1)
    assert "Check the network" in failure.stderr
    hub.fails_after = None
    lowmem("resume", tmp_path / "run", env=client)
    first, count = weight_downloads()[-1]
    assert (first >= 10 * 2**20, first + count) == (True, size)
    assert "pytorch_model.bin" not in {name for name, _, _ in hub.sent}

    assert json_of("plan", *arguments, env={**client, "HF_ENDPOINT": closed_port_url()})["download_bytes"] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/typo", "was not found"),
        ("someone/gated", "is gated. Accept its licence"),
        ("someone/GGUF", "is a GGUF model"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused(name, message, hub, client, tiny_model, tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "tiny-Q4_K_M.gguf").touch()
    hub.models, hub.gated = {"someone/gated": tiny_model(), "someone/GGUF": tmp_path / "gguf"}, {"someone/gated"}
    arguments = ["--model", name, "--data", write_data(tmp_path / "data.json"), "--run", tmp_path / "run"]
    assert message in lowmem("train", *arguments, env=client, expect=2).stderr
    assert not list(tmp_path.glob("*run*"))


def test_no_network_is_named_as_the_cause(client, tmp_path):
    arguments = ["--model", "someone/tiny", "--data", write_data(tmp_path / "data.json")]
    refusal = lowmem("train", *arguments, env={**client, "HF_ENDPOINT": closed_port_url()}, expect=2)
    assert "the Hub cannot be reached" in refusal.stderr
