"""A conversation in Claude's account export."""

from typing import Any

from lowmem_ui.data.readers.chat_logs.transcript import HIDDEN, OTHER_VERSION, TOOL, Transcript, branch


def wrote(row: dict[str, Any]) -> bool:
    messages = row.get("chat_messages")
    if not isinstance(messages, list):
        return False
    return isinstance(messages[0], dict) and "sender" in messages[0] if messages else "uuid" in row


def read(row: dict[str, Any], transcript: Transcript) -> None:
    messages = kept = row["chat_messages"]
    nodes = {message["uuid"]: message for message in messages if message.get("uuid")}
    if any(message.get("parent_message_uuid") in nodes for message in messages):  # Older exports have no branches.
        kept = branch(nodes, row.get("current_leaf_message_uuid"), "parent_message_uuid")
    transcript.note(OTHER_VERSION, len(messages) - len(kept))
    for message in kept:
        role = "user" if message["sender"] == "human" else message["sender"]
        attachments = message.get("attachments") or []
        for attachment in attachments:
            transcript.attach(role, attachment.get("file_name"), attachment.get("extracted_content"))
        attached = {attachment.get("file_name") for attachment in attachments}
        for file in message.get("files") or []:
            if file.get("file_name") not in attached:
                transcript.attach(role)
        # Where there are blocks, "text" repeats them, with reasoning and notices run in among the words.
        for block in message.get("content") or [{"type": "text", "text": message.get("text")}]:
            _add(role, block, transcript)


def _add(role: str, block: dict[str, Any], transcript: Transcript) -> None:
    kind = block["type"]
    if kind in ("text", "voice_note"):
        transcript.say(role, block.get("text"))
    elif kind == "thinking":
        transcript.say(role, None, block.get("thinking"))
    elif kind in ("image", "document"):
        transcript.attach(role)
    else:
        transcript.say(role, None)
        transcript.note(TOOL if "tool" in kind else HIDDEN)
