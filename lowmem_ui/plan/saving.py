"""How long to go between saves. A pure function of the gauge, of what a save costs and of recent faults."""

_CALM_SECONDS = 300
_SHORTEST_SECONDS = 15
_AMPLE_HEADROOM_BYTES = 2e9
_HALVING_BYTES = 1.5e9
# The share of the run's time that saving may take: as a rule, and under the worst pressure.
_USUAL_SHARE, _WORST_SHARE = 0.03, 0.10
_PRESSURE_BELOW = 1 / 3  # A run that merely fills the memory, with no headroom, is still calmer than this.


def save_interval_seconds(headroom_bytes: float, save_seconds: float, seconds_since_fault: float | None) -> float:
    """`headroom_bytes` is how much other programs could still take before the run must make room; below 0, it has."""
    calm: float = 2 ** min((headroom_bytes - _AMPLE_HEADROOM_BYTES) / _HALVING_BYTES, 0)
    if seconds_since_fault is not None:
        calm = min(calm, 0.1 + seconds_since_fault / (4 * _CALM_SECONDS))
    share = min(_USUAL_SHARE * max(_PRESSURE_BELOW / max(calm, 1e-3), 1), _WORST_SHARE)
    return max(calm * _CALM_SECONDS, _SHORTEST_SECONDS, save_seconds / share)
