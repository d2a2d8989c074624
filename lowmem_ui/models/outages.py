"""Retries Hub requests through an outage: a lost connection, a sign-in page, a rate limit or server errors."""

import contextlib
import email.utils
import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from huggingface_hub import errors as hf_errors

from lowmem_ui import failures, jobs, proxies
from lowmem_ui.models import hub_compat
from lowmem_ui.protocol import Progressed
from lowmem_ui.words import duration_in_words

# How long to keep retrying without success: a small request, a large one, and one inside `transferring`.
_QUESTION_SECONDS, _DATA_SECONDS, _TRANSFER_SECONDS = 20, 300, 3600
_LONGEST_ASKED_SECONDS = 600  # The Hub counts requests in windows of five minutes.
_LONG_TRY_SECONDS = 400  # This exceeds every timeout, so an attempt that lasted so long must have received data.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _TICK_SECONDS = 1, 10, 0.5
_NOT_THE_HUB = "something else answered in its place, such as a Wi-Fi sign-in page or a firewall"
_T = TypeVar("_T")


class Intercepted(Exception):
    """An answer that looks like success, but is not what the Hub would send."""


@dataclass(frozen=True)
class Outage:
    cause: str  # It is shown in brackets after "The Hub cannot be reached".
    asked_seconds: float | None = None  # How long the Hub has asked us to wait before retrying.

    def __str__(self) -> str:
        if self.asked_seconds is not None:
            return f"The Hub is busy and asks for a pause of {duration_in_words(self.asked_seconds)}. Waiting"
        return f"The Hub cannot be reached ({self.cause}). Waiting for it"


_on_wait: ContextVar[Callable[[str], None] | None] = ContextVar("on_wait", default=None)
_waits: dict[object, str] = {}


@contextlib.contextmanager
def transferring(on_wait: Callable[[str], None]) -> Iterator[None]:
    """Let Hub requests within this context wait up to an hour for an outage to end.

    `on_wait` is called with the cause twice a second, and may raise to cancel the wait.
    """
    token = _on_wait.set(on_wait)
    try:
        yield
    finally:
        _on_wait.reset(token)


def transferring_in_job(notify: jobs.Notify) -> contextlib.AbstractContextManager[None]:
    return transferring(lambda reason: notify(Progressed(reason)))


def current_wait() -> str:
    """Return why a thread of this process is waiting for the Hub, or "" if none is."""
    return next(iter(_waits.copy().values()), "")


def retry_through_outage(
    request: Callable[[], _T], progress: Callable[[], int] = lambda: 0, *, is_large: bool = False
) -> _T:
    """Call `request`, retrying through an outage. The time limit restarts when `progress` grows or a try lasts long.

    Outside `transferring` nobody can cancel the wait, so the limit is short, or a few minutes if the request
    `is_large`.
    """
    on_wait = _on_wait.get()
    patience = _TRANSFER_SECONDS if on_wait else _DATA_SECONDS if is_large else _QUESTION_SECONDS
    done, failing_since, pause, announced = -1, 0.0, 0.0, ""
    while True:
        tried_at = time.monotonic()
        try:
            return request()
        except Exception as error:
            if (outage := outage_of(error)) is None:
                raise
            if progress() > done or time.monotonic() - tried_at > _LONG_TRY_SECONDS:
                done, failing_since, pause = progress(), time.monotonic(), _FIRST_PAUSE_SECONDS
            limit = max(patience, _LONGEST_ASKED_SECONDS) if outage.asked_seconds else patience
            seconds = max(outage.asked_seconds or 0, pause)
            if time.monotonic() + seconds - failing_since > limit:
                raise
        if not on_wait and str(outage) != announced:
            logging.getLogger(__name__).warning("%s...", announced := str(outage))
        _wait(seconds, str(outage), on_wait)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _wait(seconds: float, reason: str, on_wait: Callable[[str], None] | None) -> None:
    _waits[key := object()] = reason
    try:
        for _ in range(math.ceil(seconds / _TICK_SECONDS)):
            if on_wait:
                on_wait(reason)
            time.sleep(_TICK_SECONDS)
    finally:
        del _waits[key]


def outage_of(error: BaseException) -> Outage | None:
    """Return the outage behind `error`, or None if retrying would not help.

    The whole chain of causes is searched, since huggingface_hub often wraps the real one in an error of its own.
    """
    if (response := response_of(error)) is not None:
        status = response.status_code
        if status in (408, 429) or (status >= 500 and status != 511):
            return Outage(f"it answers with error {status}", _asked_seconds(response.headers))
        return Outage(_NOT_THE_HUB) if _is_not_from_hub(response) else None
    for each in failures.chain(error):
        from_network = _network_kinds(each)
        if isinstance(each, Intercepted | json.JSONDecodeError | hf_errors.FileMetadataError):
            return Outage(_NOT_THE_HUB)
        if from_network & {"LocalProtocolError", "UnsupportedProtocol"}:  # Our own request is at fault.
            return None
        if from_network and "CERTIFICATE_VERIFY_FAILED" in str(each):
            return Outage("its certificate is not trusted, as behind a Wi-Fi sign-in page or a filtering proxy")
        # Subclasses, such as BrokenPipeError, do not count.
        is_from_xet = type(each) in (ConnectionError, TimeoutError)
        if from_network & {"RequestError", "SOCKSError"} or hub_compat.is_cut_short(each) or is_from_xet:
            return Outage(f"no connection{' through the proxy' * proxies.in_use()}")
    return None


def lasting_cause(error: BaseException) -> str | None:
    """Return the cause of a failure that is not worth retrying, or None if it has nothing to do with the network."""
    if (response := response_of(error)) is not None:
        return f"it answers with error {response.status_code}"
    if any(isinstance(each, hf_errors.OfflineModeIsEnabled) for each in failures.chain(error)):
        return "HF_HUB_OFFLINE is set"
    is_hubs = _network_kinds(error) or isinstance(error, hf_errors.LocalEntryNotFoundError)
    return type(error).__name__ if is_hubs else None


def _network_kinds(error: BaseException) -> set[str]:
    """Return the names of the HTTP library's error classes that `error` is an instance of.

    They are matched by name, since huggingface_hub changes that library between releases.
    """
    return {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith(("httpx", "socksio"))}


def response_of(error: BaseException) -> Any:
    responses = (getattr(each, "response", None) for each in failures.chain(error))
    return next((response for response in responses if response is not None), None)


def _is_not_from_hub(response: Any) -> bool:
    """Whether an error response came from something other than the Hub, such as a firewall.

    The Hub gives its reason for a refusal in a header. A firewall sends a web page, or refuses even API requests.
    """
    if "X-Error-Code" in response.headers or "X-Error-Message" in response.headers:
        return False
    content_type = response.headers.get("Content-Type", "")
    is_page = content_type.startswith("text/html") and response.status_code != 404  # A 404 page may be a mirror's.
    is_refusal = response.status_code == 403 and (content_type or "/api/" in response.url.path)
    return bool(is_refusal and "json" not in content_type) or response.status_code in (407, 511) or is_page


def _asked_seconds(headers: Any) -> float | None:
    """Return how many seconds the response asks us to wait, or None if it does not say.

    Retry-After holds seconds or a date. The Hub's own RateLimit header says when its count resets.
    """
    asked = headers.get("Retry-After", "").strip()
    if asked.isdecimal():
        return int(asked)
    if date := email.utils.parsedate_tz(asked):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(reset[1]) if reset else None
