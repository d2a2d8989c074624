"""The other end of `client.py`: makes the API's calls in our own interpreter, each on a thread, until the host goes."""

import base64
import json
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import IO, Any

from lowmem_ui import api, jobs
from lowmem_ui.api import for_page
from lowmem_ui.errors import NeedsConsent


class _Backend:
    def __init__(self, channel: IO[str]) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self._iterators: dict[int, Any] = {}

    def answer(self, request: jobs.Message) -> None:
        try:
            line = json.dumps({**self._reply(request), "number": request["number"]})
        except Exception as error:
            is_expected = isinstance(error, api.InputError | api.JobError | OSError)
            if not is_expected:
                traceback.print_exc()
            text = str(error) if is_expected else f"Something went wrong in lowmem_ui ({error!r}). Runs are safe."
            kind = "InputError" if isinstance(error, api.InputError) else "JobError"
            consent = error.args if isinstance(error, NeedsConsent) else None
            line = json.dumps({"error": kind, "text": text, "consent": consent, "number": request["number"]})
        with self._lock:
            print(line, file=self._channel, flush=True)

    def _reply(self, request: jobs.Message) -> jobs.Message:
        if "call" in request:
            result = getattr(for_page, request["call"])(*request["args"], **request["kwargs"])
            if not isinstance(result, Iterator):
                return {"result": result}
            self._iterators[request["number"]] = result
            return {"iterator": request["number"]}
        if "close" in request:
            self._iterators.pop(request["close"]).close()
            return {}
        for item in self._iterators[request["next"]]:
            return {"bytes": base64.b64encode(item).decode()} if isinstance(item, bytes) else {"result": item}
        return {"ended": True}


def main() -> None:
    backend = _Backend(jobs.claim_output())
    for line in sys.stdin:
        threading.Thread(target=backend.answer, args=[json.loads(line)], daemon=True).start()


if __name__ == "__main__":
    try:
        main()
    finally:
        jobs.leave(0)
