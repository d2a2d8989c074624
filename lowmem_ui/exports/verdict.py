"""From three models' predictions to a verdict on an export."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

from lowmem_ui.plan.settings import Export

Verdict = Literal["same", "close", "weakened", "lost", "unchecked"]
_LEAST_GAIN = 0.02  # In loss. A share of less than this would be noise.
_LEAST_EFFECT = 1e-4
_BETTER = {
    "q4_k_m": "--gguf-type q6_k",
    "q5_k_m": "--gguf-type q8_0",
    "q6_k": "--gguf-type q8_0",
    "q8_0": "--gguf-type f16",
    "bf16": "--gguf-type f16",
    "nf4": "--to int8",
    "int8": "--to merged",
}


class Predictions(TypedDict):
    """One of each for every learned token."""

    losses: list[float]
    likeliest: list[int]


class Check(TypedDict):
    verdict: Verdict
    text: str
    num_tokens: NotRequired[int]
    agreement: NotRequired[float]  # The share of tokens at which the export and base + adapter predict the same.
    base_loss: NotRequired[float]
    tuned_loss: NotRequired[float]
    exported_loss: NotRequired[float]
    gain_kept: NotRequired[float | None]  # Of the fall in loss from base to tuned. None if there was none.
    effect_kept: NotRequired[float | None]  # Of what the adapter changes, for better or worse. None if nothing.


def not_checked(reason: str) -> Check:
    return {"verdict": "unchecked", "text": f"The export was not checked: {reason.rstrip('.')}."}


def judge(
    predictions: Mapping[str, Predictions], settings: Export, *, into_other_weights: bool, base_difference: str = ""
) -> Check:
    base, tuned, exported = (predictions[name]["losses"] for name in ("base", "tuned", "exported"))
    if not all(map(math.isfinite, base + tuned)):
        return not_checked("the base or the adapter gives no finite loss")
    if not all(map(math.isfinite, exported)):
        return {"verdict": "lost", "text": "Warning: the export gives no finite loss. Its type overflows; use bf16."}
    pairs = zip(predictions["tuned"]["likeliest"], predictions["exported"]["likeliest"], strict=True)
    agreement = fmean(ours == theirs for ours, theirs in pairs)
    base_loss, tuned_loss, exported_loss = map(fmean, (base, tuned, exported))
    gain = base_loss - tuned_loss
    gain_kept = (base_loss - exported_loss) / gain if gain > _LEAST_GAIN else None
    # The export's shift from the base, projected on the adapter's. Rounding noise averages out of this, and it
    # works on examples that the adapter was not trained for.
    size = fmean((t - b) ** 2 for b, t in zip(base, tuned, strict=True))
    overlap = fmean((t - b) * (e - b) for b, t, e in zip(base, tuned, exported, strict=True))
    effect_kept = overlap / size if size > _LEAST_EFFECT**2 else None

    kept = min((share for share in (gain_kept, effect_kept) if share is not None), default=1.0)
    is_same = agreement >= 0.97 and abs(exported_loss - tuned_loss) < 0.01 + 0.01 * tuned_loss
    verdict: Verdict = "lost" if kept < 0.3 else "weakened" if kept < 0.8 else "same" if is_same else "close"
    sentences = [
        _headline(verdict, settings, into_other_weights),
        f"It predicts the same token as base + adapter at {agreement:.0%} of {len(base)} places.",
        f"Loss: base {base_loss:.3f}, base + adapter {tuned_loss:.3f}, export {exported_loss:.3f}.",
    ]
    if gain_kept is not None:
        sentences.append(f"{max(gain_kept, 0):.0%} of the tuning's gain survived.")
    elif effect_kept is not None:
        sentences.append(
            f"The adapter gains nothing on these examples; {max(effect_kept, 0):.0%} of its effect is there."
        )
    else:
        sentences.append("The adapter changes nothing on these examples.")
    if into_other_weights:
        sentences.append(
            "The adapter was merged into other weights than it was trained against; this is the difference."
        )
    return {
        "verdict": verdict,
        "text": " ".join(sentences),
        "num_tokens": len(base),
        "agreement": agreement,
        "base_loss": base_loss,
        "tuned_loss": tuned_loss,
        "exported_loss": exported_loss,
        "gain_kept": gain_kept,
        "effect_kept": effect_kept,
    }


def _headline(verdict: Verdict, settings: Export, into_other_weights: bool) -> str:
    if verdict in ("same", "close"):
        return f"Checked: the export is {'the model' if verdict == 'same' else 'close to the model'} that was trained."
    problem = f"Warning: the export has lost {'most' if verdict == 'lost' else 'part'} of the tuning."
    if better := _BETTER.get(settings.gguf_type if settings.to == "gguf" else settings.to):
        return f"{problem} Rounding to this type ate it, so export again with {better}."
    if into_other_weights:
        return f"{problem} Export again without --merge-into."
    return f"{problem} Use the adapter itself (--to adapter), which is not rounded."
