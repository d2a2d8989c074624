"""Tries every causal language model of the installed transformers, as a tiny random copy, against stock PEFT.

`python -m scripts.sweep` prints a verdict for each family; `--write` also rewrites the table in docs/models.md.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lowmem_ui.data.tokens.rows import IGNORED, Row
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.models.base import find_base
from lowmem_ui.models.facts import read_facts
from lowmem_ui.plan.batching import Batching
from lowmem_ui.runs.progress import Progress
from lowmem_ui.settings.schema import Recipe
from lowmem_ui.worker import self_check
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.model.adapter import Adapter
from lowmem_ui.worker.model.shrink import VOCAB_SIZE, random_model, tiny_config
from lowmem_ui.worker.model.skeleton import Skeleton, model_loader
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.train import optimizer
from lowmem_ui.worker.train.checkpoint import State
from lowmem_ui.worker.train.step import Stepper
from tests.support import engine, exports, generating, stock

Kind = Literal["exact", "refused", "wrong", "crashed", "not decoder-only", "not built"]
FAMILIES = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "llava", "mistral3"])
_TOLERANCE = 1e-3
_MOST_BYTES = 5 * 10**9
_DOC = Path(__file__).parent.parent / "docs" / "models.md"
_HEADING = "## Every family\n"


class Verdict(NamedTuple):
    kind: Kind
    detail: str = ""


def judge(family: str, **changes: Any) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = Path(scratch) / "model"
        try:
            if not save_tiny(family, folder, **changes):
                return Verdict("not decoder-only")
        except Exception as error:
            return Verdict("not built", _one_line(error))
        try:
            base = find_base(str(folder))
            facts = read_facts(base.config, base.tensors(), "none")
            may_pack = self_check.check(folder, list(base.tensors()))
        except (InputError, JobError) as error:
            return Verdict("refused", str(error))
        try:
            errors = _errors(folder, Batching.of(facts, may_pack=may_pack, shared_prefix=0, has_dropout=False))
        except Exception as error:
            return Verdict("crashed", _one_line(error))
    detail = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return Verdict("exact" if all(error < _TOLERANCE for error in errors.values()) else "wrong", detail)


def judge_at_full_depth(family: str) -> Verdict:
    """A user's model is checked with all its layers, and a family may pass with six and fail with sixty."""
    if (verdict := judge(family)).kind != "exact":
        return verdict
    config = transformers.AutoConfig.for_model(family)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        config.save_pretrained(folder)
        try:
            self_check.check(Path(folder), list(Skeleton(config, torch.float32).module.state_dict()))
        except (InputError, JobError) as error:
            return Verdict("refused", str(error))
    return verdict


def save_tiny(family: str, folder: Path, **changes: Any) -> bool:
    """False for an encoder, or for the decoder of a pair. Raises if stock transformers cannot run the copy."""
    full = transformers.AutoConfig.for_model(family)
    if getattr(full, "is_encoder_decoder", False):
        return False
    # Six layers hold every kind in most families. A config that lists its layers one by one keeps them all.
    with contextlib.suppress(Exception):
        depth = {"num_hidden_layers": 6, **changes}
        has_text_part = full.get_text_config() is not full
        config = transformers.AutoConfig.for_model(family, **({"text_config": depth} if has_text_part else depth))
        return _save(tiny_config(config), folder)
    return _save(tiny_config(transformers.AutoConfig.for_model(family, **changes)), folder)


def _save(config: Any, folder: Path) -> bool:
    random_model(config).save_pretrained(folder)
    model, input_ids = _load(folder), torch.arange(3, 23)[None]
    with torch.no_grad():
        whole, part = (model(input_ids=ids, use_cache=False).logits[:, :12] for ids in (input_ids, input_ids[:, :12]))
    if not whole.isfinite().all():
        raise ValueError("its logits are not finite")
    return bool(stock.distance(part, whole) < _TOLERANCE)


def _load(folder: Path) -> Any:
    loader = model_loader(transformers.AutoConfig.from_pretrained(folder))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return loader.from_pretrained(folder, dtype=torch.float32, **options).eval()


def _errors(folder: Path, batching: Batching) -> dict[str, float]:
    """After one real step: our loss and gradients against PEFT's, and the merged model against base + adapter."""
    base, device = find_base(str(folder)), Device()
    model = StreamedModel(base, "none", device, torch.float32)
    adapter = Adapter(model, Recipe(rank=4, alpha=8), base.name)
    layout = engine.layout_on(device, len(model.layers), homes=("disk",) * len(model.layers), kept_layers=1)
    stepper = Stepper(model, adapter, layout, batching)
    generator = torch.Generator().manual_seed(0)
    token_ids = (torch.randint(3, VOCAB_SIZE, (length,), generator=generator).tolist() for length in (23, 20, 7, 5))
    rows = [Row(ids, [IGNORED] * 3 + ids[3:]) for ids in token_ids]
    stepper.gradients(rows)
    optimizer.update(adapter, 1, 0.01, 0, optimizer.gradient_norm(adapter), 1)
    loss = stepper.gradients(rows)
    State.of(adapter, {}, Progress(base=base, quant="none", compute="fp32"), {}).write(folder.with_name("adapter"))

    saved = str(folder.with_name("adapter"))
    tuned = peft.PeftModel.from_pretrained(_load(folder), saved, is_trainable=True, torch_device="cpu").eval()
    summed: Any = sum(stock.summed_loss(tuned, row) for row in rows)
    expected = summed / sum(row.num_learned for row in rows)
    expected.backward()
    merged = _load(exports.export(folder.with_name("adapter"), folder.with_name("merged")))
    with torch.no_grad():
        input_ids = torch.tensor([rows[0].input_ids])
        logits = [each(input_ids=input_ids, use_cache=False).logits for each in (merged, tuned)]
    return {
        "loss": abs(loss / expected.item() - 1),
        "gradients": stock.distance(engine.gradients_of(stepper), stock.gradients(tuned)),
        "merge": stock.distance(*logits),
        **_answer_errors(folder, tuned),
    }


def _answer_errors(folder: Path, tuned: Any) -> dict[str, float]:
    """The share of greedy answers that differ from stock `generate`'s, in a tight batch of tuned and base rows."""
    prompts = generating.random_prompts(VOCAB_SIZE)
    asked = [(model, prompt) for model in (tuned, _load(folder)) for prompt in prompts]
    try:
        expected = [generating.stock_answer(model, prompt) for model, prompt in asked]
    except Exception:  # transformers cannot generate with this copy, so there is nothing to compare with.
        return {}
    loaded = generating.load(folder, {"tuned": folder.with_name("adapter")}, limits=generating.TIGHT)
    found = generating.answers(loaded, [(prompt, name) for name in ("tuned", None) for prompt in prompts])
    if found != expected:  # It may be transformers' own cache that is wrong, as in phi4_multimodal.
        expected = [generating.stock_answer(model, prompt, use_cache=False) for model, prompt in asked]
    share = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True)) / len(found)
    return {"answers" if loaded.generator.can_batch else "plain answers": share}


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _table(verdicts: dict[str, Verdict]) -> str:
    lines = [f"With transformers {transformers.__version__} and PEFT {peft.__version__}:", ""]
    lines += ["| Verdict | Count | Families |", "| --- | --- | --- |"]
    for kind in ("exact", "refused", "wrong", "crashed", "not built", "not decoder-only"):
        families = [family for family, verdict in verdicts.items() if verdict.kind == kind]
        lines.append(f"| {kind} | {len(families)} | {', '.join(families)} |")
    exact = {family: verdict.detail for family, verdict in verdicts.items() if verdict.kind == "exact"}
    plain = [family for family, detail in exact.items() if "plain answers" in detail]
    lines += [
        "",
        f"Of the exact ones, {len(plain)} [generate by the plain path](answers.md#the-generator): {', '.join(plain)}.",
    ]
    if unjudged := ", ".join(family for family, detail in exact.items() if "answers" not in detail):
        lines.append(f"Stock `generate` fails on the copies of {unjudged}, so their answers are unchecked.")
    return "\n".join(lines) + "\n"


def _set_up_process() -> None:
    """A family whose tiny copy runs away with memory fails by itself, and leaves the machine alone."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    verdicts = {}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), _set_up_process) as pool:
        for family, verdict in zip(options.families, pool.map(judge_at_full_depth, options.families), strict=True):
            verdicts[family] = verdict
            print(f"{family:32}{verdict.kind:18}{verdict.detail}", flush=True)
    print(f"\n{_table(verdicts)}")
    if options.write:
        before = _DOC.read_text(encoding="utf-8").partition(_HEADING)[0]
        _DOC.write_text(f"{before}{_HEADING}\n{_table(verdicts)}", encoding="utf-8")


if __name__ == "__main__":
    main()
