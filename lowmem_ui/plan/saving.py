"""Decides how long to go between checkpoints, from the free memory, the time that a save takes and recent faults."""

_CALM_SECONDS = 300
_SHORTEST_SECONDS = 15
_AMPLE_HEADROOM_BYTES = 2e9
_HALVING_BYTES = 1.5e9
# The share of the run's time that saving may take: normally, and under the worst memory pressure.
_USUAL_SHARE, _WORST_SHARE = 0.03, 0.10
_PRESSURE_BELOW = 1 / 3  # A `calm` below this counts as memory pressure. Zero headroom alone stays above it.


def save_interval_seconds(headroom_bytes: float, save_seconds: float, seconds_since_fault: float | None) -> float:
    """Return the time between checkpoints, which is shorter when memory is tight or a fault was recent.

    `headroom_bytes` is how much more other programs could take before the run must shrink. It is negative once the run
    has shrunk.
    """
    calm: float = 2 ** min((headroom_bytes - _AMPLE_HEADROOM_BYTES) / _HALVING_BYTES, 0)
    if seconds_since_fault is not None:
        calm = min(calm, 0.1 + seconds_since_fault / (4 * _CALM_SECONDS))
    share = min(_USUAL_SHARE * max(_PRESSURE_BELOW / max(calm, 1e-3), 1), _WORST_SHARE)
    return max(calm * _CALM_SECONDS, _SHORTEST_SECONDS, save_seconds / share)
