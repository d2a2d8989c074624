"""Converts chats in OpenAI's, ShareGPT's and similar formats to the one form that chat templates take."""

import json
from typing import Any

from lowmem_ui.data.findings import Unusable
from lowmem_ui.data.readers.rows import Message, Number, is_turn

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
}


def text_of(value: Any) -> str:
    if isinstance(value, list | dict):
        raise Unusable("a list or an object stands where text should")
    if isinstance(value, Number):
        return "" if value.typed == "NaN" else value.typed  # pandas writes an empty cell as NaN.
    text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Unusable("it holds half of an emoji's \\u escape") from None
    return text


def messages_of(value: Any) -> list[Message]:
    turns = decoded(value, "the chat")
    if not isinstance(turns, list) or not all(map(is_turn, turns)):
        raise Unusable('the chat is not a list of turns, each with a "role" and a "content"')
    messages: list[Message] = []
    for message in map(_message, turns):
        if "tool_calls" in message and not message["content"] and messages and "tool_calls" in messages[-1]:
            messages[-1]["tool_calls"] += message["tool_calls"]  # ShareGPT gives each call a turn of its own.
        else:
            messages.append(message)
    return messages


def tools_of(value: Any) -> list[dict[str, Any]]:
    tools = decoded(value, "the list of tools") if value else []
    tools = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise Unusable("a tool is not an object")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def decoded(value: Any, what: str) -> Any:
    """Parse `value` as JSON if it is a string, since tables and OpenAI's own format keep JSON inside strings."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unusable(f"{what} is not valid JSON") from None


def _message(turn: dict[str, Any]) -> Message:
    fields = {str(name).strip().lower(): value for name, value in turn.items() if value is not None}
    speaker = str(fields.get("role", fields.get("from"))).strip()
    role = _ROLES.get(speaker.lower().replace("-", "_"))
    if role is None:
        raise Unusable(f'the role "{speaker[:30]}" is none of system, user, assistant and tool')
    content = next((fields[name] for name in ("content", "value", "text", "parts") if name in fields), None)
    calls = content if role == "call" else fields.get("tool_calls") or fields.get("function_call")
    if content is None and not calls and role != "assistant":
        raise Unusable(f'a {role} turn has no "content"')
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = (
        {"role": "assistant", "content": ""} if role == "call" else {"role": role, "content": _words(content)}
    )
    if calls:
        calls = decoded(calls, "a tool call")
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    for name in ("tool_call_id", "name", "reasoning_content"):
        if fields.get(name):
            message[name] = text_of(fields[name])
    if fields.get("weight") == 0:
        message["weight"] = 0
    return message


def _words(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content)
    if not all(isinstance(part, str) or (isinstance(part, dict) and part.get("text") is not None) for part in content):
        raise Unusable("a turn holds a picture, a sound or something else that is not text")
    return "\n".join(text_of(part if isinstance(part, str) else part["text"]) for part in content)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Unusable("a tool call names no function")
    arguments = decoded(function.get("arguments") or function.get("parameters") or {}, "a tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": text_of(function["name"]), "arguments": arguments}}
