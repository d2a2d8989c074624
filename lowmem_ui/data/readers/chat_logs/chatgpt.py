"""A conversation in ChatGPT's account export, which is a tree of every message and every rewriting of one."""

import re
from typing import Any

from lowmem_ui.data.readers.chat_logs.transcript import HIDDEN, OTHER_VERSION, TOOL, UNFINISHED, Transcript, branch

# The page draws citations and links from these marks, most of which are set between private-use characters.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')
_MARK = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue203-\ue206]| ?【[^【】†]{1,20}†[^【】]*】")


def wrote(row: dict[str, Any]) -> bool:
    nodes = row.get("mapping")
    if not isinstance(nodes, dict):
        return False
    return "current_node" in row or any(isinstance(node, dict) and "message" in node for node in nodes.values())


def read(row: dict[str, Any], transcript: Transcript) -> None:
    nodes = row["mapping"]
    kept = [node["message"] for node in branch(nodes, row.get("current_node"), "parent") if node.get("message")]
    transcript.note(OTHER_VERSION, sum(bool(node.get("message")) for node in nodes.values()) - len(kept))
    for message in kept:
        _add(message, transcript)


def _add(message: dict[str, Any], transcript: Transcript) -> None:
    role, content, metadata = message["author"]["role"], message["content"], message.get("metadata") or {}
    kind = content.get("content_type", "text")
    if kind == "user_editable_context" or metadata.get("is_user_system_message"):
        custom = metadata.get("user_context_message_data") or {}
        for text in custom.values() or (content.get("user_profile"), content.get("user_instructions")):
            transcript.instruct(text)
    elif role == "tool" or (message.get("recipient") or "all") != "all":
        transcript.note(TOOL)
    elif kind == "thoughts":
        transcript.say(role, None, "\n\n".join(each.get("content") or "" for each in content["thoughts"]))
    elif metadata.get("is_visually_hidden_from_conversation") or kind not in ("text", "multimodal_text", "code"):
        transcript.note(HIDDEN, content.get("parts") != [""])
    elif role == "system":
        transcript.instruct("\n".join(content["parts"]))
    else:
        _say(role, content.get("parts") or [content.get("text") or ""], metadata, transcript)
        is_cut = (metadata.get("finish_details") or {}).get("type") == "interrupted"
        if role == "assistant" and (is_cut or message.get("status") == "finished_partial_completion"):
            transcript.rule_out(UNFINISHED)


def _say(role: str, parts: list[Any], metadata: dict[str, Any], transcript: Transcript) -> None:
    texts = [part if isinstance(part, str) else part.get("text") for part in parts if part]
    text = "\n".join(filter(None, texts))
    transcript.say(role, _MARK.sub("", _ENTITY.sub(r"\1", text)) if role == "assistant" else text)
    is_spoken = any(isinstance(part, dict) and part.get("text") for part in parts)  # Its sound adds nothing.
    # A picture is listed both among the parts and among the attachments.
    for _ in range(max(0 if is_spoken else texts.count(None), len(metadata.get("attachments") or []))):
        transcript.attach(role)
