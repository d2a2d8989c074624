"""What all the page's events share."""

from typing import Any

# No event is a public route, and none covers its outputs with a spinner.
PRIVATELY: dict[str, Any] = {"api_name": False, "show_progress": "hidden"}
# For events that answer at once, and must not wait behind slow ones.
QUIETLY: dict[str, Any] = {**PRIVATELY, "queue": False}


def expected_errors(api: Any) -> tuple[type[Exception], ...]:
    """Errors whose message is written for the user."""
    return api.InputError, api.JobError, OSError
