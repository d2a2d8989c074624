"""The loss curve, as SVG: it needs no plotting library and looks the same under every Gradio."""

import math
from statistics import fmean
from typing import Any

_WIDTH, _HEIGHT = 640, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 12, 26, 24
_MOST_POINTS = 300


def loss_curve(losses: list[float], evaluations: list[dict[str, Any]], total_steps: int) -> str:
    # A long run is drawn as the means of equal stretches.
    size = max(math.ceil(len(losses) / _MOST_POINTS), 1)
    training = [(min(at + size, len(losses)), fmean(losses[at : at + size])) for at in range(0, len(losses), size)]
    held_out = [(each["step"], each["loss"]) for each in evaluations]
    values = [loss for _, loss in training + held_out] or [0.0, 1.0]
    margin = (max(values) - min(values)) * 0.05 or 0.1
    low, high = max(min(values) - margin, 0), max(values) + margin

    def x(step: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * step / total_steps:.1f}"

    def y(loss: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (high - loss) / (high - low):.1f}"

    def line(points: list[tuple[int, float]], kind: str) -> str:
        corners = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        return f"<polyline class='lowmem-{kind}' points='{corners}'/>"

    parts = []
    for level in (low + (high - low) * third / 3 for third in range(4)):
        parts.append(f"<line x1='{x(0)}' x2='{x(total_steps)}' y1='{y(level)}' y2='{y(level)}'/>")
        parts.append(f"<text x='{_LEFT - 6}' y='{y(level)}' dy='4' text-anchor='end'>{level:.2f}</text>")
    parts += [
        f"<text x='{x(0)}' y='{_HEIGHT - 6}'>Step 0</text>",
        f"<text x='{x(total_steps)}' y='{_HEIGHT - 6}' text-anchor='end'>{total_steps:,}</text>",
        f"<text x='{x(total_steps)}' y='14' text-anchor='end'>Solid: training loss. Dashed: held-out loss</text>",
        line(training, "training"),
        line(held_out, "held-out"),
        *(f"<circle cx='{x(step)}' cy='{y(loss)}' r='3.5'/>" for step, loss in held_out[-_MOST_POINTS:]),
    ]
    frame = f"viewBox='0 0 {_WIDTH} {_HEIGHT}' role='img' aria-label='Loss by step'"
    return f"<svg class='lowmem-curve' {frame}>{''.join(parts)}</svg>"
