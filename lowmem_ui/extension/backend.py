"""Serves `client.py`: runs each API call on a thread of our own interpreter, until the host closes the pipe."""

import base64
import itertools
import traceback
from collections.abc import Generator, Iterator
from typing import Any, cast

from lowmem_ui import protocol
from lowmem_ui.api import for_page
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.extension.messages import Bytes, Call, Iteration
from lowmem_ui.protocol import Message, Result

_iterators: dict[int, Generator[Any, None, None]] = {}
_handles = itertools.count()


def _answer(request: Message, send: protocol.Send) -> None:
    try:
        if reply := _reply(request):
            send(reply)
    except (InputError, JobError):
        raise
    except OSError as error:
        raise JobError(str(error)) from None
    except Exception as error:
        traceback.print_exc()
        raise JobError(f"Something went wrong in lowmem_ui ({error!r}). Runs are safe.") from None


def _reply(request: Message) -> Message | None:
    match request:
        case Call():
            result = getattr(for_page, request.name)(*request.args, **request.kwargs)
            if not isinstance(result, Iterator):
                return Result(result)
            _iterators[handle := next(_handles)] = cast("Generator[Any, None, None]", result)
            return Iteration(handle)
        case Iteration(close=True):
            _iterators.pop(request.handle).close()
        case Iteration():
            for item in _iterators[request.handle]:
                return Bytes(base64.b64encode(item).decode()) if isinstance(item, bytes) else Result(item)
    return None


if __name__ == "__main__":
    protocol.serve(_answer, concurrently=True)
