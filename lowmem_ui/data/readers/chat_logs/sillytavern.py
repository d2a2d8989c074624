"""A chat log of SillyTavern: perhaps a header, and then a line for each message."""

import re
from collections import Counter
from typing import Any

from lowmem_ui.data.readers.chat_logs.transcript import HIDDEN, MALFORMED, OTHER_VERSION, TOOL, Transcript
from lowmem_ui.data.readers.column_names import count_known, plain
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.histories import spelled
from lowmem_ui.data.readers.rows import Rows

_MACRO = re.compile(r"(?i)\{\{(user|char)\}\}")
_ATTACHMENTS = ("image", "file", "media", "files")


def wrote(row: Any) -> bool:
    return _is_header(row) or (isinstance(row, dict) and "mes" in row and "is_user" in row)


def chats(file: DataFile, rows: Rows) -> Rows:
    """Yield the file's chat. Logs that were joined into one file are told apart by their headers."""
    start, messages = "", list[dict[str, Any]]()
    for spot, row in rows:
        if _is_header(row):
            if start:
                yield from _chat(file, start, messages)
            start, messages = spot, []
        elif isinstance(row, dict) and isinstance(row.get("mes"), str):
            start = start or spot
            messages.append(row)
        else:
            file.findings.skip(f"{file.name}, {spot}", "it is not a message as SillyTavern writes one")
    yield from _chat(file, start, messages)


def _is_header(row: Any) -> bool:
    if not isinstance(row, dict) or "mes" in row or count_known(list(row), ()):
        return False
    return "chat_metadata" in row or row.keys() >= {"user_name", "character_name", "create_date"}


def _chat(file: DataFile, spot: str, messages: list[dict[str, Any]]) -> Rows:
    transcript = Transcript(file, spot)
    spellings: dict[str, str] = {}
    for message in messages:  # A name that was typed anew in another way is still the same character's.
        message["name"] = spellings.setdefault(plain(_name(message)), _name(message))
    try:
        shown = [message for message in messages if not message.get("is_system")]
        for message in messages:
            if message.get("is_system"):
                transcript.note(TOOL if _extra(message).get("tool_invocations") else HIDDEN)
        spoken = [message for message in shown if _extra(message).get("type") != "narrator"]
        speakers = Counter(map(_name, spoken))
        characters = {_name(message) for message in spoken if not message.get("is_user")}
        own = spelled(file.recipe.speaker or "", speakers) if file.recipe.speaker else None
        if len(characters) > 1:  # In a group, the user chooses whose words to learn.
            file.speakers += speakers
            if own is None:
                file.findings.skip(transcript.place, "the chosen speaker is not in this group chat")
                return
        user = next((_name(message) for message in spoken if message.get("is_user")), "User")
        for message in shown:
            is_narrator = _extra(message).get("type") == "narrator"
            is_own = not is_narrator and (_name(message) == own if own else not message.get("is_user"))
            is_named = len(characters) > 1 and not (is_own or is_narrator)
            names = {"user": user, "char": min(characters) if len(characters) == 1 else _name(message)}
            _add(message, "assistant" if is_own else "user", f"{_name(message)}: " * is_named, names, transcript)
    except MALFORMED:
        file.findings.skip(transcript.place, "it is not a conversation as SillyTavern writes one")
    else:
        yield from transcript.rows()


def _add(message: dict[str, Any], role: str, prefix: str, names: dict[str, str], transcript: Transcript) -> None:
    swipes = message.get("swipes") or [""]
    # "mes" is the chosen swipe, with any later edits.
    text = _MACRO.sub(lambda macro: names[macro[1].lower()], message["mes"])
    transcript.say(role, text and prefix + text, _extra(message).get("reasoning"))
    transcript.note(OTHER_VERSION, len(swipes) - 1)
    if any(_extra(message).get(name) for name in _ATTACHMENTS):
        transcript.attach(role)


def _name(message: dict[str, Any]) -> str:
    return str(message.get("name") or "").strip()


def _extra(message: dict[str, Any]) -> dict[str, Any]:
    return message.get("extra") or {}
