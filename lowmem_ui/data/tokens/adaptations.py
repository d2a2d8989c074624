"""Pieces of Jinja that go before a chat template, to rewrite a chat that it could not otherwise render whole.

Training runs these very pieces, and the export's template begins with them, so the two cannot build different prompts.
They use only the Jinja that llama.cpp has too.
"""

import copy
import itertools
import json
from typing import Any

from lowmem_ui.data.readers.rows import Message

OPENER = "(The chat begins.)"

# Both rewritings below gather each `role` and `text` in `chat.turns`, and join it to a last turn of the same role.
_BEGIN = "{%- set chat = namespace(turns=[], text='') %}"
_ADD_TURN = (
    "{%- set joins = chat.turns and chat.turns[-1].role == role and not chat.turns[-1].tool_calls %}"
    "{%- set chat.turns = (chat.turns[:-1] if joins else chat.turns) + [{'role': role, "
    "'content': (chat.turns[-1].content + '\\n' if joins else '') + chat.text, "
    "'reasoning_content': (chat.turns[-1].reasoning_content if joins else '') or turn.reasoning_content or '', "
    "'weight': 0 if turn.weight == 0 or (joins and chat.turns[-1].weight == 0) else 1}] %}"
)
TOOLS_AS_TEXT = (
    _BEGIN + "{%- for turn in messages %}{%- set role = 'user' if turn.role == 'tool' else turn.role %}"
    "{%- set chat.text = '<tool_response>\\n' + turn.content + '\\n</tool_response>' if turn.role == 'tool' "
    "else turn.content or '' %}"
    "{%- for call in turn.tool_calls or [] %}{%- set chat.text = chat.text + ('\\n' if chat.text else '') + "
    "'<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' %}{%- endfor %}" + _ADD_TURN + "{%- endfor %}"
    "{%- set messages = chat.turns %}"
    "{%- if tools %}{%- set has_system = messages[0].role == 'system' %}"
    "{%- set chat.text = (messages[0].content + '\\n\\n' if has_system else '') + 'You can call these tools:' %}"
    "{%- for tool in tools %}{%- set chat.text = chat.text + '\\n' + tool.function | tojson %}{%- endfor %}"
    "{%- set messages = [{'role': 'system', 'content': chat.text}] + (messages[1:] if has_system else messages) %}"
    "{%- set tools = none %}{%- endif %}"
)
# A system message after the first becomes the user's, and turns of one role in a row become one.
ALTERNATE = (
    _BEGIN + "{%- for turn in messages %}{%- if turn.tool_calls or turn.role == 'tool' %}"
    "{%- set chat.turns = chat.turns + [turn] %}{%- else %}{%- set chat.text = turn.content %}"
    "{%- set is_late = turn.role == 'system' and chat.turns and chat.turns[-1].role != 'system' %}"
    "{%- set role = 'user' if is_late else turn.role %}"
    + _ADD_TURN
    + "{%- endif %}{%- endfor %}{%- set messages = chat.turns %}"
)
USER_FIRST = (
    "{%- set first_turn = 1 if messages[0].role == 'system' else 0 %}"
    "{%- if messages | length == first_turn or messages[first_turn].role == 'assistant' %}"
    f"{{%- set messages = messages[:first_turn] + [{{'role': 'user', 'content': '{OPENER}'}}]"
    " + messages[first_turn:] %}{%- endif %}"
)
FOLD_SYSTEM = (
    "{%- if messages[0]['role'] == 'system' and messages | length > 1 %}{%- set messages = "
    "[{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}] + messages[2:] %}"
    "{%- endif %}"
)
IN_ORDER = (TOOLS_AS_TEXT, ALTERNATE, USER_FIRST, FOLD_SYSTEM)

# One of these goes before a template that cannot render even a plain chat.
REPAIRS = (
    "{%- set tools = tools or [] %}",
    # The template of a model that also sees takes only lists of parts.
    "{%- set chat = namespace(turns=[]) %}{%- for turn in messages %}{%- set chat.turns = chat.turns + [{'role': "
    "turn.role, 'content': [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content}] %}"
    "{%- endfor %}{%- set messages = chat.turns %}",
    # The template insists on an answer's reasoning, even if that is empty.
    "{%- set chat = namespace(turns=[]) %}{%- for turn in messages %}{%- set chat.turns = chat.turns + [{'role': "
    "turn.role, 'content': turn.content, 'reasoning_content': turn.reasoning_content or '', 'tool_calls': "
    "turn.tool_calls or []} if turn.role == 'assistant' else turn] %}{%- endfor %}{%- set messages = chat.turns %}",
)


def with_default_system(template: str, prompt: str) -> str:
    """Return a template that adds `prompt` as the system message of any chat that has none."""
    opening = f"[{{'role': 'system', 'content': {json.dumps(prompt, ensure_ascii=False)}}}]"
    condition = "{%- if messages[0]['role'] != 'system' %}"
    return f"{condition}{{%- set messages = {opening} + messages %}}{{%- endif %}}{template}"


def opening_an_answer(template: str) -> str:
    """Return a template whose prompt ends just where a plain answer begins, so that the model does not think first."""
    return (
        "{%- set opens_answer = add_generation_prompt %}{%- set add_generation_prompt = false %}{%- if opens_answer %}"
        "{%- set messages = messages + [{'role': 'assistant', 'content': '@@answer@@'}] %}{%- endif %}"
        "{%- set whole_chat %}" + template.removesuffix("\n") + "{% endset %}{{ whole_chat.split('@@answer@@')[0] }}"
    )


def with_switch_set(template: str, variable: str, *, to: bool) -> str:
    """Return a template that thinks unless it is told not to, or one that never does.

    llama.cpp turns thinking on unasked, so a default of off would not hold there.
    """
    setting = f"{{%- set {variable} = {str(to).lower()} %}}"
    return (f"{{%- if {variable} is not defined %}}{setting}{{%- endif %}}" if to else setting) + template


def with_whole_descriptions(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each tool the fields that some templates insist on."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
    return [{**tool, "function": empty | tool["function"]} for tool in tools]


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Return a copy of the messages with nine-character tool call ids, the only kind that Mistral's templates take.

    A tool result with no id is matched to the oldest call that has no result yet.
    """
    result, waiting, numbers = copy.deepcopy(messages), {}, itertools.count(1)
    for message in result:
        for call in message.get("tool_calls", []):
            new = f"call{next(numbers):05d}"
            waiting[call.get("id", new)] = call["id"] = new
        if message["role"] == "tool" and waiting:
            old = message.get("tool_call_id")
            message["tool_call_id"] = waiting.pop(old if old in waiting else next(iter(waiting)))
    return result


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each of a turn's calls a turn of its own, followed by its result. The calls must have ids."""
    results = {each["tool_call_id"]: each for each in messages if each["role"] == "tool" and "tool_call_id" in each}
    turns: list[Message] = []
    for message in messages:
        for call in message.get("tool_calls", []):
            turns += [{**message, "tool_calls": [call]}, *filter(None, [results.get(call["id"])])]
            message = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
        if message["role"] != "assistant" or message["content"]:
            turns += [message] * (message.get("tool_call_id") not in results)
    return turns
