"""A verdict has bounds on both sides and floors on agreement and loss, and its text says what is wrong."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowmem_ui.exports.verdict import judge
from lowmem_ui.settings.schema import Export
from tests.support.exports import export, our_adapter

NUM_TOKENS = 200
Q4 = {"to": "gguf", "gguf_type": "q4_k_m"}


def judged(*, gain=0.5, spread=0.3, share=1.0, shift=0.0, noise=0.0, agreement=1.0, settings=None, **options):
    """An export that has `share` of the adapter's effect on each token's loss, plus a shift and some noise."""
    draw = random.Random(0).gauss

    def centred(size):
        return [sign * value for value in (draw(0, size) for _ in range(NUM_TOKENS // 2)) for sign in (1, -1)]

    effects = [each - gain for each in centred(spread)]
    losses = {
        "base": [2.0] * NUM_TOKENS,
        "tuned": [2 + each for each in effects],
        "exported": [2 + share * each + shift + error for each, error in zip(effects, centred(noise), strict=True)],
    }
    predictions = {side: {"losses": values, "likeliest": [0] * NUM_TOKENS} for side, values in losses.items()}
    predictions["exported"]["likeliest"] = [int(place >= agreement * NUM_TOKENS) for place in range(NUM_TOKENS)]
    return judge(predictions, Export(**settings or {}), **{"into_other_weights": False, **options})


@pytest.mark.parametrize(
    ("case", "verdict", "words"),
    [
        ({}, "same", "is the model that was trained"),
        ({"share": 0.9, "agreement": 0.92}, "close", "90% of the tuning's gain"),
        ({"gain": 0.12, "shift": 0.026, "noise": 0.25, "agreement": 0.85, "settings": Q4}, "close", "close to"),
        ({"gain": 0, "spread": 0.001, "noise": 0.3, "agreement": 0.8, "settings": Q4}, "close", "too small to tell"),
        ({"gain": 0.15, "shift": -0.12, "agreement": 0.8, "spread": 0.5, "into_other_weights": True}, "close", "lower"),
        ({"gain": 0.05, "shift": 0.1, "spread": 0.5, "settings": Q4}, "weakened", "is in the export.*q6_k"),
        ({"share": 0.5}, "weakened", "lost part"),
        ({"share": 0, "agreement": 0.3, "gain": 1.5}, "lost", "lost most"),
        ({"share": 1.5}, "weakened", "too strong.*1.5 times"),
        ({"share": 3, "gain": 0, "agreement": 0.4}, "lost", "too strong.*3.0 times"),
        ({"share": 10, "gain": 0}, "lost", "too strong.*many times"),
        ({"agreement": 0.8}, "weakened", "predicts otherwise"),
        ({"agreement": 0.6, "settings": Q4}, "weakened", "predicts otherwise.*q6_k"),
        ({"gain": 0, "shift": 0.4}, "weakened", "predicts otherwise"),
        ({"agreement": 0}, "lost", "another model"),
        ({"gain": 0, "spread": 0, "shift": 9}, "lost", "another model"),
        ({"gain": -0.01, "spread": 0, "shift": 9, "agreement": 0}, "lost", "another model"),
        ({"shift": 9, "noise": 2, "agreement": 0}, "lost", "another model"),
    ],
)
def test_a_verdict_says_what_is_wrong(case, verdict, words):
    check = judged(**case)
    assert check["verdict"] == verdict
    assert re.search(words, check["text"])
    assert check["text"].startswith("Checked" if verdict in ("same", "close") else "Warning")


@given(
    gain=st.sampled_from([-0.5, -0.001, 0, 0.021, 1]),
    spread=st.sampled_from([0, 0.001, 0.3]),
    share=st.sampled_from([-3, 0, 1, 2, 90]),
    shift=st.sampled_from([-0.05, 0, 0.05, 9]),
    noise=st.sampled_from([0, 0.3]),
    agreement=st.sampled_from([0, 0.6, 1]),
)
def test_no_verdict_states_an_absurd_share_or_praises_a_distant_model(**case):
    check = judged(**case)
    assert all(0 <= int(share) <= 125 for share in re.findall(r"(-?\d+)%", check["text"]))
    if case["agreement"] < 1 or abs(check["exported_loss"] - check["tuned_loss"]) > 0.3:
        assert check["verdict"] in ("weakened", "lost")


@pytest.mark.parametrize(
    ("case", "verdict"),
    [({}, "other_base"), ({"agreement": 0.9}, "other_base"), ({"share": 0}, "lost"), ({"shift": 1e999}, "lost")],
)
def test_another_base_is_said_first_and_is_never_called_the_model_that_was_trained(case, verdict):
    check = judged(**case, base_difference="config.json differs")
    assert check["verdict"] == verdict
    assert re.match(r"Warning: the base differs[^.]*config\.json differs", check["text"])
    assert "the model that was trained" not in check["text"]


def test_an_export_that_rounding_has_made_another_model_is_not_close(tiny_model, tmp_path):
    adapter = our_adapter(tiny_model(), tmp_path / "adapter")
    check = export(adapter, tmp_path / "out", to="nf4", strength=0, check=True)["check"]
    assert check["verdict"] in ("weakened", "lost")
    assert "--to int8" in check["text"]
