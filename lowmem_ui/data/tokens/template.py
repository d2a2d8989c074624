"""A model's chat template, and the changes needed to render any chat through it without losing a part.

What a template supports is found by trying it. Where chats must be changed to suit it, the same change is prepended to
the template that is exported with the adapter, so that a prompt is built after export as it was in training.
"""

import copy
import itertools
import json
import time
from functools import cached_property
from typing import Any

from lowmem_ui.data.findings import Findings, Unusable
from lowmem_ui.data.readers.rows import Message
from lowmem_ui.data.shapes.examples import Example
from lowmem_ui.models.tokenizer import MARK

# For a base model with no template. It needs no new tokens, which an adapter could not learn.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role | capitalize }}:\n"
    "{{ message.content | trim }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)
_FOLD_SYSTEM = (
    "{%- if messages[0]['role'] == 'system' and messages | length > 1 %}{%- set messages = "
    "[{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}] + messages[2:] %}"
    "{%- endif %}"
)
_OPEN_AN_ANSWER = (
    "{%- set opens_answer = add_generation_prompt %}{%- set add_generation_prompt = false %}{%- if opens_answer %}"
    "{%- set messages = messages + [{'role': 'assistant', 'content': '@@answer@@'}] %}{%- endif %}"
    "{%- set whole_chat %}TEMPLATE{% endset %}{{ whole_chat.split('@@answer@@')[0] }}"
)
_FIX_DATE = "{%- set date_string = "
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hi"}


def with_default_system(template: str, prompt: str) -> str:
    """Return a template that adds `prompt` as the system message of any chat that has none."""
    opening = f"[{{'role': 'system', 'content': {json.dumps(prompt, ensure_ascii=False)}}}]"
    condition = "{%- if messages[0]['role'] != 'system' %}"
    return f"{condition}{{%- set messages = {opening} + messages %}}{{%- endif %}}{template}"


class Template:
    def __init__(self, tokenizer: Any, findings: Findings) -> None:
        self._tokenizer, self._findings = tokenizer, findings
        self._is_changed = not tokenizer.chat_template
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        own = tokenizer.get_chat_template()
        if "strftime_now" in own and "date_string" in own and not own.startswith(_FIX_DATE):
            # Llama 3.2 writes today's date into every prompt, which from tomorrow on would not be the one trained on.
            tokenizer.chat_template, self._is_changed = f'{_FIX_DATE}"{time.strftime("%d %b %Y")}" %}}{own}', True
        self._has_folded = False
        self._prompts_differ: bool | None = None  # Decided from the first chat, by `_prompt_differs`.

    def render(self, messages: list[Message], tools: Any = None, *, to_prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=to_prompt)
            )
        except Exception as error:  # A template is a Jinja program, and can raise any error.
            raise Unusable(f"the model's chat template refuses it ({str(error)[:120]})") from None

    def suited(self, example: Example) -> Example:
        """Return the chat rewritten so that the template can render all of it, tools and system prompt included."""
        messages, tools = example["messages"], example.get("tools")
        if (tools or any("tool_calls" in each or each["role"] == "tool" for each in messages)) and not self._has_tools:
            self._findings.remark("This model's template has no place for tools, so they are written out as text.")
            messages, tools = _with_tools_as_text(messages, tools), None
        elif any("tool_calls" in each for each in messages) and not self._shows_tools("call_1"):
            messages = _with_nine_character_ids(messages)
        if messages[0]["role"] == "system" and not self._has_system:
            self._has_folded = True
            system, first, *rest = messages
            if first["role"] == "user":
                messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
            else:
                messages = [{**system, "role": "user"}, first, *rest]
        if self._prompts_differ is None:
            self._prompts_differ = self._prompt_differs(messages)
        return {"messages": messages, "tools": tools} if tools else {"messages": messages}

    def to_export(self, system_prompt: str | None) -> str | None:
        """Return a template that builds prompts as the training chats were built, or None if the model's own does."""
        if self._prompts_differ is None:
            return None
        template = own = self._tokenizer.get_chat_template()
        if self._prompts_differ:
            template = _OPEN_AN_ANSWER.replace("TEMPLATE", template.removesuffix("\n"))
        if self._has_folded:
            template = _FOLD_SYSTEM + template
        if system_prompt:
            template = with_default_system(template, system_prompt)
        return template if self._is_changed or template != own else None

    @cached_property
    def _has_system(self) -> bool:
        """Whether the template renders a system message.

        Some refuse the role, some drop it, and Mistral's drops it only from a chat that ends with an answer.
        """
        return self._shows([{"role": "system", "content": MARK}, _QUESTION, _ANSWER], None, 1)

    @cached_property
    def _has_tools(self) -> bool:
        return self._shows_tools("call00001")

    def _shows_tools(self, call_id: str) -> bool:
        function = {"name": f"f{MARK}", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": call_id, "type": "function", "function": {"name": f"f{MARK}", "arguments": {}}}
        messages: list[Message] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": MARK, "tool_call_id": call_id},
            _ANSWER,
        ]
        return self._shows(messages, [{"type": "function", "function": function}], 3)

    def _shows(self, messages: list[Message], tools: Any, num_marks: int) -> bool:
        try:
            return self.render(messages, tools).count(MARK) >= num_marks
        except Unusable:
            return False

    def _prompt_differs(self, messages: list[Message]) -> bool:
        """Return whether the template's generation prompt differs from what precedes an answer in training.

        The prompt may open a <think> that the answers lack, or omit an empty think block that precedes them in
        training.
        """
        last = next(message for message in reversed(messages) if message["role"] == "assistant")
        answer: Message = {**_ANSWER, "content": last["content"].strip()[:100_000] or "Hi"}
        if "reasoning_content" in last:
            answer["reasoning_content"] = last["reasoning_content"]
        prompt, chat = (
            self._tokenizer.encode(text, add_special_tokens=False)
            for text in (self.render([_QUESTION], to_prompt=True), self.render([_QUESTION, answer]))
        )
        before_answer = self.render([_QUESTION, {**_ANSWER, "content": MARK}]).partition(MARK)[0]
        stops_short = before_answer.strip() != self.render([_QUESTION], to_prompt=True).strip()
        has_reasoning = "reasoning_content" in answer or "</think>" in answer["content"]
        return bool(chat[: len(prompt)] != prompt) or (stops_short and not has_reasoning)


def _with_nine_character_ids(messages: list[Message]) -> list[Message]:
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


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        parts += [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if result and result[-1]["role"] == role:
            parts.insert(0, result.pop()["content"])
        result.append({"role": role, "content": "\n".join(filter(None, parts))})
        if "weight" in message:
            result[-1]["weight"] = message["weight"]
    if tools:
        own = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        offer = "\n".join(["You can call these tools:", *(_json(tool["function"]) for tool in tools)])
        result.insert(0, {"role": "system", "content": "\n\n".join([*own, offer])})
    return result


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
