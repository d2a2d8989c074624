"""A chat log of text-generation-webui, which lists pairs of a question and an answer."""

from typing import Any

from lowmem_ui.data.readers.chat_logs.transcript import OTHER_VERSION, TOOL, Transcript

_BEFORE_A_GREETING = "<|BEGIN-VISIBLE-CHAT|>"


def wrote(row: dict[str, Any]) -> bool:
    pairs = _pairs(row)
    return isinstance(pairs, list) and (isinstance(pairs[0], list) if pairs else "visible" in row)


def read(row: dict[str, Any], transcript: Transcript) -> None:
    metadata = row.get("metadata") or {}
    for number, (question, answer, *more) in enumerate(_pairs(row)):
        asked, answered = (metadata.get(f"{role}_{number}") or {} for role in ("user", "assistant"))
        for attachment in asked.get("attachments") or []:
            text = None if attachment.get("type") == "image" else attachment.get("content")
            transcript.attach("user", attachment.get("name"), text)
        if len(more) > 1 and more[1].get("role") == "system":
            transcript.instruct(question)
        elif question and question != _BEFORE_A_GREETING:
            transcript.say("user", question)
        transcript.say("assistant", answer)
        transcript.note(TOOL, len(answered.get("tool_sequence") or []) + bool(more and more[0]))
        transcript.note(OTHER_VERSION, sum(len(each.get("versions") or [each]) - 1 for each in (asked, answered)))


def _pairs(row: dict[str, Any]) -> Any:
    """Return the pairs as the model saw them. The "visible" ones are the same, escaped for the page."""
    return row.get("internal", row.get("data", row["data_visible"]) if "data_visible" in row else None)
