"""Line charts as SVG, which needs no plotting library and looks the same under every Gradio."""

from collections.abc import Callable, Sequence
from html import escape
from statistics import fmean

Points = Sequence[Sequence[float]]
_WIDTH, _HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 10, 14, 26


class Chart:
    def __init__(
        self,
        title: str,
        x_end: float,
        x_words: tuple[str, str],
        low: float,
        high: float,
        y_words: Callable[[float], str],
    ) -> None:
        self._title, self._x_end, self._low, self._high = title, x_end or 1, low, max(high, low + 1e-6)
        self._parts: list[str] = []
        self._legend: list[str] = []
        for level in (low + (self._high - low) * third / 3 for third in range(4)):
            y = self._y(level)
            self._parts.append(f"<line class='lowmem-grid' x1='{_LEFT}' x2='{_WIDTH - _RIGHT}' y1='{y}' y2='{y}'/>")
            self._parts.append(f"<text x='{_LEFT - 6}' y='{y}' dy='4' text-anchor='end'>{y_words(level)}</text>")
        for x, anchor, words in zip((_LEFT, _WIDTH - _RIGHT), ("start", "end"), x_words, strict=True):
            self._parts.append(f"<text x='{x}' y='{_HEIGHT - 5}' text-anchor='{anchor}'>{words}</text>")

    def line(self, points: Points, kind: str, name: str, *, dots: bool = False) -> None:
        if not points:
            return
        corners = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._parts.append(f"<polyline class='lowmem-{kind}' points='{corners}'/>")
        self._parts += [
            f"<circle class='lowmem-{kind}' cx='{self._x(x)}' cy='{self._y(y)}' r='3'/>" for x, y in points if dots
        ]
        self._key(f"<polyline class='lowmem-{kind}' points='0,6 22,6'/>", name)

    def marks(self, marks: Sequence[tuple[float, str]], shape: str, name: str, *, on_top: bool) -> None:
        """Draw the SVG path `shape` along the top or bottom edge, at each mark's x and with its text as a tooltip."""
        y = _TOP if on_top else _HEIGHT - _BOTTOM
        for x, text in marks:
            self._parts.append(f"<path d='M{self._x(x)},{y}{shape}'><title>{escape(text)}</title></path>")
        if marks:
            self._key(f"<path d='M11,6{shape}'/>", name)

    def html(self) -> str:
        frame = f"viewBox='0 0 {_WIDTH} {_HEIGHT}' role='img' aria-label='{self._title}'"
        caption = f"<figcaption><b>{self._title}</b>{''.join(self._legend)}</figcaption>"
        return f"<figure class='lowmem-chart'>{caption}<svg {frame}>{''.join(self._parts)}</svg></figure>"

    def _key(self, sample: str, name: str) -> None:
        self._legend.append(
            f"<small><svg width='22' height='12' aria-hidden='true'>{sample}</svg>{escape(name)}</small>"
        )

    def _x(self, value: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - _RIGHT) * min(value / self._x_end, 1):.1f}"

    def _y(self, value: float) -> str:
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (self._high - value) / (self._high - self._low):.1f}"


def loss_chart(title: str, last_step: int, points: Points) -> Chart:
    """Return an empty loss chart whose axes are scaled to fit `points`."""
    losses = [loss for _, loss in points] or [0.0, 1.0]
    margin = (max(losses) - min(losses)) * 0.05 or 0.1
    low, high = max(min(losses) - margin, 0), max(losses) + margin
    return Chart(title, last_step, ("Step 0", f"{last_step:,}"), low, high, "{:.2f}".format)


def smoothed(points: Points) -> Points:
    reach = len(points) // 15 + 1
    return [(x, fmean(y for _, y in points[max(at - reach, 0) : at + reach + 1])) for at, (x, _) in enumerate(points)]
