"""What a chat template can render and how it shows reasoning. All of it is found by trying, and none by its name."""

import re
import time
from functools import cached_property
from typing import Any, NamedTuple

from lowmem_ui.data.findings import Unusable
from lowmem_ui.data.readers.rows import Message
from lowmem_ui.data.tokens import adaptations
from lowmem_ui.models.tokenizer import MARK

# For a base model with no template. It needs no new tokens, which an adapter could not learn.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role | capitalize }}:\n"
    "{{ message.content | trim }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)
QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": "Hi"}
_MARKED_QUESTION, _MARKED_ANSWER = ({"role": role, "content": MARK} for role in ("user", "assistant"))
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Markup(NamedTuple):
    """The text around reasoning."""

    opening: str
    closing: str


THINK_TAGS = Markup("<think>\n", "\n</think>\n\n")
# These are for models that write reasoning, but whose templates have no field for it.
_MARKUPS = (
    THINK_TAGS,
    Markup("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Markup("[THINK]", "[/THINK]"),  # Magistral
    Markup("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markup("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
)


def render(tokenizer: Any, messages: list[Any], tools: Any = None, **options: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tools, tokenize=False, **options))
    except Exception as error:  # A template is a Jinja program, and can raise any error.
        raise Unusable(f"the model's chat template refuses it ({str(error)[:120]})") from None


def text_of_template(tokenizer: Any) -> str:
    """Return the tokenizer's template. If it has a second one for chats with tools, the two are made one."""
    own = tokenizer.chat_template
    if isinstance(own, dict) and {"default", "tool_use"} <= own.keys():
        with_tools, without = (own[name].removesuffix("\n") for name in ("tool_use", "default"))
        return f"{{% if tools %}}{with_tools}{{% else %}}{without}{{% endif %}}"
    return str(tokenizer.get_chat_template())


def make_usable(tokenizer: Any) -> None:
    """Give the tokenizer a template that renders a plain chat, and renders it the same way tomorrow."""
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    own = text_of_template(tokenizer)
    dated = _TODAY.sub(lambda call: f'"{time.strftime(call[2])}"', own)
    plain = [_MARKED_QUESTION, _MARKED_ANSWER]
    candidates = (repair + dated for repair in ("", *adaptations.REPAIRS))
    usable = next((each for each in candidates if _count_marks(tokenizer, plain, chat_template=each) >= 2), own)
    if usable != own:
        tokenizer.chat_template = usable


def _count_marks(tokenizer: Any, messages: list[Any], tools: Any = None, **options: Any) -> int:
    try:
        return render(tokenizer, messages, tools, **options).count(MARK)
    except Unusable:
        return 0


class Habits:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    # Roles

    @cached_property
    def has_system(self) -> bool:
        """Some templates refuse the role, some drop it, and Mistral's drops it from a chat that ends with an answer."""
        return self._shows([{"role": "system", "content": MARK}, QUESTION, ANSWER])

    @cached_property
    def takes_a_greeting(self) -> bool:
        system = [{"role": "system", "content": "Be kind."}] * self.has_system
        return all(self._shows([*each, _MARKED_ANSWER, QUESTION, ANSWER]) for each in ([], system))

    @cached_property
    def takes_any_order(self) -> bool:
        late_system = {"role": "system", "content": MARK}
        return self._shows([*[_MARKED_QUESTION] * 2, *[_MARKED_ANSWER] * 2, late_system, QUESTION, ANSWER], count=5)

    # Tools

    @cached_property
    def has_tools(self) -> bool:
        return self._shows_tools(["call00001"])

    @cached_property
    def takes_any_call_id(self) -> bool:
        return self._shows_tools(["call_1"])

    @cached_property
    def takes_calls_without_ids(self) -> bool:
        return self._shows_tools([None])

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._shows_tools(["call00001", "call00002"])

    @cached_property
    def takes_words_beside_a_reasoned_call(self) -> bool:
        call = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}
        answer = {**_MARKED_ANSWER, "tool_calls": [call], self.reasoning_field or "reasoning_content": "So"}
        return self._shows([QUESTION, answer])

    def _shows_tools(self, ids: list[str | None]) -> bool:
        """Whether the tool's description, each call's argument and each result are rendered."""
        parameters = {"type": "object", "properties": {"of": {"type": "string", "description": "What"}}}
        function = {"name": "look", "description": MARK, "parameters": {**parameters, "required": ["of"]}}
        call = {"type": "function", "function": {"name": "look", "arguments": {"of": MARK}}}
        calls = [call | ({"id": each} if each else {}) for each in ids]
        results = [{"role": "tool", "content": MARK} | ({"tool_call_id": each} if each else {}) for each in ids]
        chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results, ANSWER]
        return self._shows(chat, [{"type": "function", "function": function}], count=1 + 2 * len(ids))

    def _shows(self, messages: list[Any], tools: Any = None, *, count: int = 1, **options: Any) -> bool:
        return _count_marks(self._tokenizer, messages, tools, **options) >= count

    # Reasoning

    @cached_property
    def switch(self) -> str | None:
        """The name of the variable that turns thinking on and off, if there is one."""
        names = ("enable_thinking", "thinking")
        return next((name for name in names if self.prompt({name: True}) != self.prompt({name: False})), None)

    def switched(self, *, thinks: bool) -> dict[str, bool]:
        return {self.switch: thinks} if self.switch else {}

    @cached_property
    def reasoning_field(self) -> str | None:
        names, options = ("reasoning_content", "thinking", "reasoning"), self.switched(thinks=True)
        return next((name for name in names if self._shows([QUESTION, {**ANSWER, name: MARK}], **options)), None)

    @cached_property
    def markup(self) -> Markup | None:
        """The markup that the template or, failing that, the tokenizer knows."""
        known = (text_of_template(self._tokenizer), self._tokenizer.get_added_vocab())
        return next((each for where in known for each in _MARKUPS if each.closing.strip() in where), None)

    @cached_property
    def markup_as_written(self) -> Markup | None:
        """The markup that the model writes, which for a template with a field for reasoning may be any."""
        if self.markup or not self.reasoning_field:
            return self.markup
        options = self.switched(thinks=True)
        text = render(self._tokenizer, [QUESTION, {**_MARKED_ANSWER, self.reasoning_field: MARK}], **options)
        before, between, *_ = text.split(MARK)
        opening = before.removeprefix(self.prompt(options))
        return Markup(opening, between) if opening != before and opening.strip() and between.strip() else None

    @cached_property
    def is_for_thinking(self) -> bool:
        return bool(self.switch or self.reasoning_field or self.prompt_invites_thought)

    @cached_property
    def prompt_invites_thought(self) -> bool:
        """Whether there is no switch, and the prompt either opens a thought or stops short of an empty one."""
        prompt, before = self.prompt({}), render(self._tokenizer, [QUESTION, _MARKED_ANSWER]).partition(MARK)[0]
        opens = not before.startswith(prompt) and (self.reasoning_field or self.ends_in_a_thought(prompt))
        return not self.switch and bool(opens or "think" in before[len(prompt) :].lower())

    def ends_in_a_thought(self, prompt: str) -> bool:
        return any(prompt.rstrip().endswith(each.opening.strip()) for each in _MARKUPS)

    def prompt(self, options: dict[str, bool]) -> str:
        try:
            return render(self._tokenizer, [QUESTION], add_generation_prompt=True, **options)
        except Unusable:
            return ""
