"""A chat in Open WebUI's JSON export, which is a tree of every message and every rewriting of one."""

import html
import re
from typing import Any

from lowmem_ui.data.readers.chat_logs.transcript import DISLIKED, OTHER_VERSION, TOOL, UNFINISHED, Transcript, branch

# Reasoning and tool calls are kept inside an answer, as the markup that the page folds away.
_FOLDED = re.compile(r'<details\s+type="(reasoning|tool_calls|code_interpreter)"(.*?)(?:</details>|\Z)', re.DOTALL)
_QUOTED = re.compile(r"(?m)^> ?")


def wrote(row: dict[str, Any]) -> bool:
    chat = row.get("chat", row)
    if not isinstance(chat, dict):
        return False
    history = chat.get("history")
    is_tree = isinstance(history, dict) and isinstance(history.get("messages"), dict)
    return is_tree or (chat is not row and "models" in chat and isinstance(chat.get("messages"), list))


def read(row: dict[str, Any], transcript: Transcript) -> None:
    chat = row.get("chat", row)
    transcript.instruct((chat.get("params") or {}).get("system") or chat.get("system"))
    history = chat.get("history") or {}
    if nodes := history.get("messages"):
        kept = branch(nodes, history.get("currentId"), "parentId")
        transcript.note(OTHER_VERSION, len(nodes) - len(kept))
    else:
        kept = chat.get("messages") or []
    for message in kept:
        if message["role"] == "system":
            transcript.instruct(message["content"])
            continue
        if message["role"] == "assistant":
            _answer(message, transcript)
        else:
            transcript.say(message["role"], message["content"])
        for _ in message.get("files") or []:
            transcript.attach(message["role"])


def _answer(message: dict[str, Any], transcript: Transcript) -> None:
    if message.get("content") or not message.get("output"):
        _add_markup(message.get("content") or "", transcript)
    else:
        _add_items(message["output"], transcript)
    if (message.get("annotation") or {}).get("rating") == -1:
        transcript.rule_out(DISLIKED)
    elif message.get("error") or message.get("done") is False:
        transcript.rule_out(UNFINISHED)


def _add_markup(content: str, transcript: Transcript) -> None:
    first, *rest = _FOLDED.split(content)
    transcript.say("assistant", first)
    for kind, inside, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if kind == "reasoning":
            quoted = inside.partition("</summary>" if "</summary>" in inside else ">")[2]
            transcript.say("assistant", after, _QUOTED.sub("", html.unescape(quoted).strip()))
        else:
            transcript.note(TOOL)
            transcript.say("assistant", after)


def _add_items(items: list[dict[str, Any]], transcript: Transcript) -> None:
    transcript.say("assistant", None)
    for item in items:
        if item["type"] in ("message", "reasoning"):
            text = "".join(part.get("text") or "" for part in item.get("content") or item.get("summary") or [])
            transcript.say("assistant", *((text, None) if item["type"] == "message" else (None, text)))
        else:
            transcript.note(TOOL)
