"""From rows in the usual shapes to examples: a chat, or a piece of text."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lowmem_ui.data.read import read_rows
from lowmem_ui.errors import InputError

_ROLES = ("system", "user", "assistant")


class Message(TypedDict):
    role: str
    content: str


class Example(TypedDict):
    """Has `messages` or `text`; once tokenised, also `input_ids` and `labels`."""

    messages: NotRequired[list[Message]]
    text: NotRequired[str]
    input_ids: NotRequired[list[int]]
    labels: NotRequired[list[int]]


def read_examples(path: Path) -> Iterator[tuple[str, Example]]:
    """Each example, after the place that it came from."""
    found = False
    for place, row in read_rows(path):
        if row not in (None, {}, []):
            place = f"{path.name}, {place}"
            yield place, _example(place, row)
            found = True
    if not found:
        raise InputError(f"{path.name} is empty. Give a file with at least one example.")


def _example(place: str, row: Any) -> Example:
    fields = _fields(place, row)
    if "messages" in fields:
        if not isinstance(fields["messages"], list):
            raise InputError(f'{place}: "messages" must be a list of objects with "role" and "content".')
        return {"messages": [_message(place, message) for message in fields["messages"]]}
    if "instruction" in fields and "output" in fields:
        system, instruction, context, output = (
            _text(place, fields.get(name)) for name in ("system", "instruction", "input", "output")
        )
        turns = [("system", system)] if system else []
        turns += [("user", "\n\n".join(part for part in (instruction, context) if part.strip())), ("assistant", output)]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}
    if "text" in fields:
        return {"text": _text(place, fields["text"])}
    raise InputError(
        f"{place} has the fields {', '.join(fields)}, which are not a known shape. "
        'Give each example "messages", or "instruction" and "output", or "text".'
    )


def _message(place: str, message: Any) -> Message:
    fields = _fields(place, message)
    role = str(fields.get("role")).strip().lower()
    if role not in _ROLES or "content" not in fields or fields.get("tool_calls"):
        raise InputError(
            f'{place}: each message needs "content" and a "role" of {", ".join(_ROLES)}, and cannot call tools. '
            f"Change or remove this one: {json.dumps(message, ensure_ascii=False)[:120]}"
        )
    return {"role": role, "content": _text(place, fields["content"])}


def _fields(place: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{place}: {json.dumps(value)[:60]} should be an object, such as {{"text": "..."}}.')
    return {name.strip().lower(): content for name, content in value.items()}


def _text(place: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{place}: {json.dumps(value, ensure_ascii=False)[:60]} should be text. Put it in quotes.")
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{place} holds half of an emoji's \\u escape. Complete or remove it.") from None
    return text
