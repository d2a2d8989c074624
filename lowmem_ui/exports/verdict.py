"""Judges an export by comparing its predictions with those of the base model and of base + adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

from lowmem_ui.settings.schema import Export

Verdict = Literal["same", "close", "weakened", "lost", "unchecked", "other_base"]
_Finding = Literal["faithful", "too weak", "too strong", "costly", "astray", "another model"]
_SIDES = ("base", "tuned", "exported")
_LEAST_GAIN = 0.02  # The smallest fall in loss for which the export's share of it is more than noise.
_LEAST_EFFECT = 1e-4
# Thresholds on the share of the adapter's effect that the export has (1 is all of it).
_LOST, _WEAK, _STRONG, _ABSURD = 0.3, 0.8, 1.25, 4.0
_MOST_ERROR = 0.25  # The largest standard error at which a share is still reported.
# The most noise allowed in per-token loss. 16-bit rounding gives a tenth of this, so more means a faulty GGUF header.
_MOST_NOISE = 0.05
_SAME_AGREEMENT, _FOREIGN_AGREEMENT = 0.97, 0.5
# For the verdict "close": the least agreement, and how far the loss may drift beyond 5% of its value.
_FINE_FLOORS, _COARSE_FLOORS = (0.85, 0.03), (0.7, 0.2)
_COARSE = ("nf4", "q4_k_m", "q5_k_m", "q5_0", "q6_k", "source")
_NOT_ROUNDING = "The adapter is unharmed, so export it in another format, or as it is (--to adapter)."
_BETTER = {
    "source": "--gguf-type q8_0",
    "q4_k_m": "--gguf-type q6_k",
    "q5_k_m": "--gguf-type q8_0",
    "q5_0": "--gguf-type q8_0",
    "q6_k": "--gguf-type q8_0",
    "q8_0": "--gguf-type f16",
    "nf4": "--to int8",
    "int8": "--to merged",
}


class Predictions(TypedDict):
    """One model's loss and likeliest token at each position that is trained on."""

    losses: list[float]
    likeliest: list[int]
    fault: NotRequired[str]  # Why there are no predictions, if the exported files do not load as a model.


class Check(TypedDict):
    verdict: Verdict
    text: str
    num_tokens: NotRequired[int]
    agreement: NotRequired[float]  # The share of tokens at which the export and base + adapter predict the same.
    base_loss: NotRequired[float]
    tuned_loss: NotRequired[float]
    exported_loss: NotRequired[float]
    # The share of the fall in loss from base to tuned that the export keeps. None if there was no fall.
    gain_kept: NotRequired[float | None]
    # The share of the adapter's effect, good or bad, that the export keeps. None if it cannot be measured.
    effect_kept: NotRequired[float | None]


def not_checked(reason: str) -> Check:
    return {"verdict": "unchecked", "text": f"The export was not checked: {reason.rstrip('.')}."}


def judge(
    predictions: Mapping[str, Predictions], settings: Export, *, into_other_weights: bool, base_difference: str = ""
) -> Check:
    """Return the verdict on an export. `base_difference` describes any way its base differs from the one trained on."""
    check = _judged(predictions, settings, into_other_weights, on_its_own_base=not base_difference)
    if base_difference:
        warning = f"Warning: the base differs from the one that the adapter was trained on ({base_difference})."
        check["text"] = f"{warning} {check['text']}"
        if check["verdict"] in ("same", "close"):
            check["verdict"] = "other_base"
    return check


def gain_kept(predictions: Mapping[str, Predictions]) -> "Share | None":
    """Return the share of the fall in loss from base to tuned that the export keeps, or None if there was no fall."""
    return _Comparison(predictions).gain


@dataclass(frozen=True)
class Share:
    """The fraction of the adapter's effect or gain that the export keeps, with its standard error."""

    value: float
    error: float

    def is_under(self, bound: float) -> bool:
        return self.value + self.error < bound

    def is_over(self, bound: float) -> bool:
        return self.value - self.error > bound


class _Comparison:
    def __init__(self, predictions: Mapping[str, Predictions]) -> None:
        base, tuned, exported = (predictions[name]["losses"] for name in _SIDES)
        pairs = zip(predictions["tuned"]["likeliest"], predictions["exported"]["likeliest"], strict=True)
        self.agreement, self.num_tokens = fmean(ours == theirs for ours, theirs in pairs), len(base)
        self.base_loss, self.tuned_loss, self.exported_loss = map(fmean, (base, tuned, exported))
        self.drift = abs(self.exported_loss - self.tuned_loss)

        # Model the export's change in per-token loss as a multiple of the adapter's change, plus noise. Least squares
        # finds that multiple even on examples that the adapter was not trained for.
        shifts = [(t - b, e - b) for b, t, e in zip(base, tuned, exported, strict=True)]
        size = math.sqrt(fmean(meant**2 for meant, _ in shifts))
        multiple = fmean(meant * got for meant, got in shifts) / size**2 if size > _LEAST_EFFECT else 1.0
        squares = sorted((got - multiple * meant) ** 2 for meant, got in shifts)
        noise = math.sqrt(fmean(squares))
        # Rounding alone sends a few tokens to other experts, so the worst twentieth says nothing about the header.
        self.usual_noise = math.sqrt(fmean(squares[: len(squares) - len(squares) // 20]))
        error, gain = noise / math.sqrt(self.num_tokens), self.base_loss - self.tuned_loss
        self.has_effect = size > _LEAST_EFFECT
        self.gain = Share((self.base_loss - self.exported_loss) / gain, error / gain) if gain > _LEAST_GAIN else None
        # Whether a wrong strength accounts for most of what sets the export apart from base + adapter.
        self.is_rescaled = not _WEAK <= multiple <= _STRONG and abs(multiple - 1) * size > noise
        is_plausible = error < _MOST_ERROR * size and abs(multiple) <= _ABSURD
        is_plain = self.is_rescaled and abs(multiple - 1) * size > _LEAST_GAIN
        self.effect = Share(multiple, error / size) if self.has_effect and (is_plausible or is_plain) else None

    def finding(self, kind: str, *, into_other_weights: bool) -> tuple[Verdict, _Finding]:
        effect, gain = self.effect, self.gain
        is_far = self.agreement < _FOREIGN_AGREEMENT or self.drift > 0.5 + 0.25 * self.tuned_loss
        if is_far and not (effect and self.is_rescaled and -_LOST < effect.value <= _ABSURD):
            return "lost", "another model"
        if effect and effect.is_over(_STRONG):
            return "lost" if effect.is_over(2) else "weakened", "too strong"
        shares = [share for share in (effect, gain) if share]
        if any(share.is_under(_WEAK) for share in shares):
            if effect and not effect.is_under(_WEAK):
                return "weakened", "costly"
            return "lost" if any(share.is_under(_LOST) for share in shares) else "weakened", "too weak"
        if kind in ("f16", "bf16") and not into_other_weights and self.usual_noise > _MOST_NOISE:
            return "weakened", "astray"
        if self.agreement >= _SAME_AGREEMENT and self.drift < 0.01 + 0.01 * self.tuned_loss:
            return "same", "faithful"
        is_coarse = kind in _COARSE or into_other_weights
        least_agreement, drift = _COARSE_FLOORS if is_coarse else _FINE_FLOORS
        most_drift = max(drift + self.tuned_loss / 20, (1 - _WEAK) * abs(self.base_loss - self.tuned_loss))
        if self.agreement < least_agreement or self.drift > most_drift:
            return "weakened", "astray"
        return "close", "faithful"


def _judged(
    predictions: Mapping[str, Predictions], settings: Export, into_other_weights: bool, *, on_its_own_base: bool
) -> Check:
    if fault := predictions["exported"].get("fault"):
        return {"verdict": "lost", "text": f"Warning: the export cannot be run, because {fault}. {_NOT_ROUNDING}"}
    base, tuned, exported = (predictions[name]["losses"] for name in _SIDES)
    if not all(map(math.isfinite, base + tuned)):
        return not_checked("the base or the adapter gives no finite loss")
    if not all(map(math.isfinite, exported)):
        return {"verdict": "lost", "text": "Warning: the export gives no finite loss. Its type overflows; use bf16."}
    found, kind = _Comparison(predictions), (settings.to == "gguf" and settings.gguf_type) or settings.to
    verdict, finding = found.finding(kind, into_other_weights=into_other_weights)
    sentences = [
        _headline(verdict, finding, on_its_own_base),
        *([] if finding == "faithful" else [_advice(finding, kind, into_other_weights)]),
        f"It predicts the same token as base + adapter at {found.agreement:.0%} of {found.num_tokens} places.",
        f"Loss: base {found.base_loss:.3f}, base + adapter {found.tuned_loss:.3f}, export {found.exported_loss:.3f}.",
        *([] if finding == "another model" else [_what_survived(found, finding)]),
    ]
    if into_other_weights:
        sentences.append(
            "The adapter was merged into other weights than it was trained against; this is the difference."
        )
    has_shares = finding != "another model"
    return {
        "verdict": verdict,
        "text": " ".join(sentences),
        "num_tokens": found.num_tokens,
        "agreement": found.agreement,
        "base_loss": found.base_loss,
        "tuned_loss": found.tuned_loss,
        "exported_loss": found.exported_loss,
        "gain_kept": found.gain.value if found.gain and has_shares else None,
        "effect_kept": found.effect.value if found.effect and has_shares else None,
    }


def _headline(verdict: Verdict, finding: _Finding, on_its_own_base: bool) -> str:
    close = "close to " * (verdict == "close")
    return {
        "faithful": f"Checked: the export is {close}the model that was trained."
        if on_its_own_base
        else f"The export is {close}the adapter on this other base, and may answer otherwise than in training.",
        "too weak": f"Warning: the export has lost {'most' if verdict == 'lost' else 'part'} of the tuning.",
        "too strong": "Warning: the tuning is too strong in the export.",
        "costly": "Warning: the tuning is in the export, but its loss is higher than that of base + adapter.",
        "astray": "Warning: the export predicts otherwise than base + adapter.",
        "another model": "Warning: the export behaves as another model than base + adapter.",
    }[finding]


def _advice(finding: _Finding, kind: str, into_other_weights: bool) -> str:
    may_be_rounding = finding != "too strong" and (kind in _COARSE or finding in ("too weak", "costly"))
    if may_be_rounding and kind in _BETTER:
        return f"Rounding to this type is the likely cause, so export again with {_BETTER[kind]}."
    return "Export again without --merge-into." if into_other_weights else _NOT_ROUNDING


def _what_survived(found: _Comparison, finding: _Finding) -> str:
    effect, gain = found.effect, found.gain
    if effect and finding == "too strong":
        return f"The adapter's effect is {f'{effect.value:.1f}' if effect.value <= _ABSURD else 'many'} times its size."
    if gain and gain.value > _STRONG:
        return "Its loss is lower than that of base + adapter."
    if gain:
        return f"{max(gain.value, 0):.0%} of the tuning's gain survived."
    if effect and effect.value <= _STRONG:
        return f"The adapter gains nothing on these examples; {max(effect.value, 0):.0%} of its effect is there."
    if found.has_effect:
        return "The adapter gains nothing on these examples, and its effect is too small to tell from rounding."
    return "The adapter changes nothing on these examples."
