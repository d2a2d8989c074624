"""How often a run answers its sample prompts, and for how long."""

import math

SHARE = 0.05  # Of a run's time.
_MOST_ROUNDS = 10
_LEAST_SECONDS = 10  # Below this an answer would say nothing.


def seconds_for_a_round(run_seconds: float) -> float:
    """The first round and the last always happen, so each may take half of the share."""
    return max(SHARE * run_seconds / 2, _LEAST_SECONDS)


def steps_between_rounds(total_steps: int, run_seconds: float, round_seconds: float) -> int:
    """Evenly spaced, with as many rounds after the first as the share allows. The last is at the run's end."""
    affordable = math.floor(SHARE * run_seconds / max(round_seconds, 1e-6)) - 1
    return math.ceil(total_steps / min(max(affordable, 1), _MOST_ROUNDS))
