"""Preference tuning (DPO)."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lowmem_ui import api
from lowmem_ui.data.tokens.rows import HELD_OUT, TRAINING, RowFile
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.history import history_of
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.train.measuring import Measurer
from lowmem_ui.worker.train.rank_group import RankGroup
from lowmem_ui.worker.train.step import Stepper
from tests.support import exports, stock
from tests.support.engine import build_stepper, gradients_of, layout_on, weights_of
from tests.support.runs import adapter_bytes, at_step, copy_run, distance_of_b, prepare_run, work

PAIRS = [{"prompt": f"Say {n}.", "chosen": "aye " * (n % 3 + 1), "rejected": "no " * (n % 4 + 1)} for n in range(13)]


def turn(role, content):
    return {"role": role, "content": content}


def written(folder, rows):
    (folder / "pairs.json").write_text(json.dumps(rows), encoding="utf-8")
    return folder / "pairs.json"


@pytest.fixture(scope="module")
def template(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("pairs")
    return prepare_run(folder, tiny_model(), written(folder, PAIRS), dpo_beta=0.3)


@pytest.fixture(scope="module")
def finished(template):
    run = copy_run(template, template.path.with_name("finished"))
    work(run)
    return run


def our_step(template, model, **layout):
    stepper = build_stepper(model, template.record.recipe, Device(), layout_on(Device(), **layout), packs_up_to=99)
    examples = RowFile(template.data / TRAINING, 2)
    totals = Measurer(template.record.recipe, template.data / TRAINING, RankGroup()).measure(
        stepper, range(4), dropout_seed=None, scale=1
    )
    tuned = stock.with_lora(stock.load_base(model), template.record.recipe, weights_of(stepper))
    return {"loss": totals.loss, **totals.metrics()}, gradients_of(stepper), tuned, list(examples.stream(range(4)))


@pytest.mark.parametrize("layout", [{}, {"wave_tokens": 1, "homes": ("disk",) * 3}])
def test_loss_and_gradients_equal_autograds_in_one_wave_or_many(layout, template, tiny_model):
    means, gradients, tuned, rows = our_step(template, tiny_model(), **layout)
    base = stock.load_base(tiny_model())
    rewards = 0.3 * torch.stack([stock.summed_loss(base, row) - stock.summed_loss(tuned, row) for row in rows])
    margins = rewards[0::2] - rewards[1::2]
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    expected = {"loss": loss, "reward_accuracy": (margins > 0).float().mean(), "reward_margin": margins.mean()}
    assert means == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-3)
    assert stock.distance(gradients, stock.gradients(tuned)) < 1e-4


@pytest.mark.slow
def test_loss_and_gradients_equal_those_of_trl(template, tiny_model, tmp_path, monkeypatch):
    packages = ["trl", "datasets", "dill", "multiprocess", "xxhash"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, *packages], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    import datasets
    import trl

    means, gradients, tuned, rows = our_step(template, tiny_model())
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(tiny_model()), []
    for sides in zip(rows[0::2], rows[1::2], strict=True):
        chosen, rejected = (tokenizer.decode([label for label in row.labels if label >= 0]) for row in sides)
        pairs.append(
            {
                "prompt": tokenizer.decode(sides[0].input_ids).rpartition(chosen)[0],
                "chosen": chosen,
                "rejected": rejected,
            }
        )
    config = trl.DPOConfig(tmp_path / "out", beta=0.3, bf16=False, gradient_checkpointing=False, use_cpu=True)
    data = datasets.Dataset.from_list(pairs)
    trainer = trl.DPOTrainer(
        tuned, stock.load_base(tiny_model()), config, train_dataset=data, processing_class=tokenizer
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert means["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert stock.distance(gradients, stock.gradients(tuned)) < 1e-4


def test_a_run_starts_undecided_and_learns_to_prefer_the_chosen(finished, tmp_path):
    status = api.status(finished.path)
    assert status["eval_losses"][0] == pytest.approx(
        {"step": 0, "loss": math.log(2), "reward_accuracy": 0.5, "reward_margin": 0}
    )
    assert status["reward"]["accuracy"] == 1
    assert status["reward"]["margin"] > 1
    assert exports.export(finished.path, tmp_path / "out", check=True)["check"]["verdict"] == "same"


def test_the_reference_is_computed_once_also_across_a_resume(template, finished, tmp_path, monkeypatch):
    run, real, seen = copy_run(template, tmp_path / "run"), Stepper.losses, []

    def losses(self, rows, *rest):
        seen.extend(() if self.adapter.values(0).any() else (tuple(row.input_ids) for row in rows))
        return real(self, rows, *rest)

    monkeypatch.setattr(Stepper, "losses", losses)
    work(run, on_event=at_step(2, run.stop_request.touch))
    work(RunFolder(run.path))
    assert len(seen) == len(set(seen)) == 2 * len(PAIRS)
    assert adapter_bytes(run) == adapter_bytes(finished)
    assert (
        load_file(run.checkpoints / "step-000006/optimizer.safetensors")["held_out.reference_losses"].isfinite().all()
    )
    assert len(RowFile(run.data / HELD_OUT, 2)) == 2


@pytest.mark.slow
def test_two_ranks_learn_what_one_does(template, finished, tmp_path):
    run = copy_run(template, tmp_path / "run", {"devices": "cpu,cpu"})
    assert api.wait(api.resume(run.path))["state"] == "finished"
    assert distance_of_b(run, finished) < 1e-3
    with history_of(run) as history:
        assert history.device.ranks == 2


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Hi", " Chosen ": "Aye", "REJECTED": "No"},
        {"prompt": [turn("user", "Hi")], "chosen": [turn("assistant", "Aye")], "rejected": [turn("assistant", "No")]},
        {name: [turn("user", "Hi"), turn("assistant", text)] for name, text in (("chosen", "Aye"), ("rejected", "No"))},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Aye"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_every_usual_shape_gives_the_same_pair(row, tmp_path):
    (example,) = api.examples(written(tmp_path, [row]))
    assert example["messages"] == [turn("user", "Hi"), turn("assistant", "Aye")]
    assert example["rejected"]["messages"] == [turn("user", "Hi"), turn("assistant", "No")]
    assert list(api.examples(written(tmp_path, [row]), method="sft")) == [{"messages": example["messages"]}]


def test_pairs_that_teach_nothing_are_skipped_and_sft_takes_the_chosen(tmp_path):
    data = written(tmp_path, [*PAIRS[:2], {"prompt": "Hi", "chosen": "Same", "rejected": "Same"}])
    preview = api.preview(data)
    assert (preview["method"], preview["num_examples"]) == ("dpo", 2)
    assert "answers are the same" in preview["warnings"][0]
    assert [each["messages"][-1]["content"] for each in api.examples(data, method="sft")][1:] == ["aye aye ", "Same"]
    with pytest.raises(api.InputError, match="--chosen-column"):
        api.preview(api.sample_data(), method="dpo")
