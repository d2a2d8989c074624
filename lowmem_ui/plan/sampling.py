"""How often a run answers its sample prompts, and for how long."""

import math

SHARE = 0.05  # The share of a run's time that sampling may take.
_MOST_ROUNDS = 10
_LEAST_SECONDS = 10  # A shorter round would cut answers off before they said anything.


def seconds_for_a_round(run_seconds: float) -> float:
    """Return the time limit for a round of samples. The first and last always run, so each gets half of `SHARE`."""
    return max(SHARE * run_seconds / 2, _LEAST_SECONDS)


def steps_between_rounds(total_steps: int, run_seconds: float, round_seconds: float) -> int:
    """Return the interval that spaces evenly as many rounds as `SHARE` allows, with the last at the run's end."""
    affordable = math.floor(SHARE * run_seconds / max(round_seconds, 1e-6)) - 1
    return math.ceil(total_steps / min(max(affordable, 1), _MOST_ROUNDS))
