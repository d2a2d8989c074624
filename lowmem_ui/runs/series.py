"""A downsampled time series of a run's measurements, which draws as quickly after 100,000 steps as after 100."""

_MOST_POINTS = 300


class Series:
    """Stores values as the means of consecutive buckets. When there are too many buckets, their width doubles."""

    def __init__(self) -> None:
        self._sums: list[list[float]] = []
        self._width = 1

    def add(self, *values: float) -> None:
        if not self._sums or self._sums[-1][0] == self._width:
            if len(self._sums) == _MOST_POINTS:
                pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
                self._sums, self._width = [_added(*pair) for pair in pairs], 2 * self._width
            self._sums.append([1, *values])
        else:
            self._sums[-1] = _added(self._sums[-1], [1, *values])

    def points(self) -> list[list[float]]:
        return [[total / count for total in totals] for count, *totals in self._sums]


def _added(first: list[float], second: list[float]) -> list[float]:
    return [a + b for a, b in zip(first, second, strict=True)]
