"""The logs of programs in which people chat with a model. Each is recognised by its content."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from lowmem_ui.data.readers.chat_logs import chatgpt, claude, open_webui, sillytavern, textgen
from lowmem_ui.data.readers.chat_logs.transcript import MALFORMED, Transcript
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows


class _Program(NamedTuple):
    name: str
    description: str
    wrote: Callable[[dict[str, Any]], bool]
    read: Callable[[dict[str, Any], Transcript], None]


# These keep a whole conversation in one JSON value. SillyTavern has a line for each message instead.
_PROGRAMS = (
    _Program("ChatGPT", "a ChatGPT export", chatgpt.wrote, chatgpt.read),
    _Program("Claude", "a Claude export", claude.wrote, claude.read),
    _Program("Open WebUI", "an Open WebUI export", open_webui.wrote, open_webui.read),
    _Program("text-generation-webui", "a text-generation-webui log", textgen.wrote, textgen.read),
)


def is_log(value: Any) -> bool:
    return _program_of(value) is not None or sillytavern.wrote(value)


def with_chats(file: DataFile, rows: Rows) -> Rows:
    """Yield a JSON file's rows, with each logged conversation converted to a list of turns."""
    program = None
    for number, (spot, row) in enumerate(rows):
        if number == 0 and sillytavern.wrote(row):
            file.description = "a SillyTavern log"
            yield from sillytavern.chats(file, itertools.chain([(spot, row)], rows))
            return
        program = _program_of(row) or program
        if program is None:
            yield spot, row
            continue
        file.description = program.description
        transcript = Transcript(file, spot)
        try:
            program.read(row, transcript)
        except MALFORMED:
            file.findings.skip(transcript.place, f"it is not a conversation as {program.name} writes one")
        else:
            yield from transcript.rows()


def _program_of(value: Any) -> _Program | None:
    return next((each for each in _PROGRAMS if each.wrote(value)), None) if isinstance(value, dict) else None
