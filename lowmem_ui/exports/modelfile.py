"""Writes Ollama's Modelfile, translating the Jinja chat template into Go's syntax, since Ollama otherwise guesses.

The Jinja template is rendered with marker characters in place of the messages, and the text between them is extracted.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import TemplateError

from lowmem_ui.models.base import CHAT_TEMPLATE
from lowmem_ui.models.gguf.vocabulary import Vocabulary
from lowmem_ui.models.ollama import prompting
from lowmem_ui.models.ollama.go_template import TRIM
from lowmem_ui.models.ollama.store import OllamaModel
from lowmem_ui.runs.trained import Trained

MODELFILE = "Modelfile"
_WORD = re.compile(r"[\w.-]+")
_SYSTEM, _QUESTION, _ANSWER, _LAST = "\U0010fff0", "\U0010fff1", "\U0010fff2", "\U0010fff3"
_PARAMETERS = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}


def modelfile(
    gguf_name: str, vocabulary: Vocabulary, generation: Mapping[str, Any], on_note: Callable[[str], None]
) -> str:
    lines = [f"FROM ./{gguf_name}", _template(vocabulary, on_note), *_stops(vocabulary.stop_tokens)]
    # Unlike transformers, Ollama penalises repetition by default, which distorts a memorised answer.
    settings = {"repetition_penalty": 1.0} | {name: value for name, value in generation.items() if value is not None}
    lines += [f"PARAMETER {key} {float(settings[name]):g}" for name, key in _PARAMETERS.items() if name in settings]
    return "\n".join(lines) + "\n"


def modelfile_after(
    source: OllamaModel, gguf_name: str, vocabulary: Vocabulary, trained: Trained, on_note: Callable[[str], None]
) -> str:
    """Write the Modelfile of a model that came from Ollama, with the system prompt and the parameters that it had.

    It keeps its template too, which may know tools, if that prompts it as it was trained.
    """
    system = trained.system_prompt() or source.system_prompt
    if source.system_prompt not in ("", system):
        on_note("The run's chats all had a system prompt of their own, which replaces the one that the model had.")
    if not _can_quote(system):  # Our own template then supplies it, as its default.
        system = ""
    lines = [f"FROM ./{gguf_name}", *_own_prompting(source, system, vocabulary, trained)]
    if len(lines) == 1:
        lines.append(_template(vocabulary, on_note))
        if source.programs.get("renderer") or ".Tools" in source.template:
            on_note(
                "Ollama's template would not prompt the model as it was trained, so ours replaces it. It has no tools."
            )
    if system:
        lines.append(f'SYSTEM """{system}"""')
    parameters = {"repeat_penalty": 1.0, **source.parameters}
    lines += _stops([*(parameters.pop("stop", None) or []), *vocabulary.stop_tokens])
    numbers = {key: value for key, value in parameters.items() if isinstance(value, int | float)}
    lines += [f"PARAMETER {key} {json.dumps(value)}" for key, value in numbers.items() if _WORD.fullmatch(key)]
    return "\n".join(lines) + "\n"


def _own_prompting(source: OllamaModel, system: str, vocabulary: Vocabulary, trained: Trained) -> list[str]:
    """Return the lines by which the source was prompted, or none if they would not give the prompts of training."""
    tried, of_the_file = {"Be brief.": "Be brief.", "": system}, trained.base.folder / CHAT_TEMPLATE
    if source.programs.get("renderer") and of_the_file.exists():  # Ollama's own code does what that template does.
        theirs = of_the_file.read_text("utf-8")
        lines = [f"{key.upper()} {name}" for key, name in source.programs.items() if _WORD.fullmatch(name)]
        if source.system_prompt and not system:
            return []
    else:
        theirs = prompting.translated(source) or ""
        lines = [f'TEMPLATE """{source.template}"""'] if _can_quote(source.template) else []
    return lines if theirs and prompting.prompts_alike(vocabulary.tokenizer, theirs, tried) else []


def _can_quote(text: str) -> bool:
    """Whether text can stand between triple quotes in a Modelfile, which has no way to escape them."""
    return '"""' not in text and not text.startswith('"')


def _stops(texts: Iterable[str]) -> list[str]:
    quotes = {text: '"' if text.isprintable() and '"' not in text else '"""' for text in texts if _can_quote(text)}
    return [f"PARAMETER stop {quote}{text}{quote}" for text, quote in quotes.items()]


def _template(vocabulary: Vocabulary, on_note: Callable[[str], None]) -> str:
    template = "{{ .Prompt }}"  # A model with no chat template continues text.
    if vocabulary.tokenizer.chat_template:
        try:
            template = _go_template(vocabulary)
        except (TemplateError, ValueError):
            on_note("The chat template could not be put into Ollama's syntax. Write TEMPLATE in the Modelfile by hand.")
    return f'TEMPLATE """{template}"""'


def _go_template(vocabulary: Vocabulary) -> str:
    tokenizer = vocabulary.tokenizer

    def render(system: str | None, question: str, answer: str, last: str) -> str:
        turns = [("system", system), ("user", question), ("assistant", answer), ("user", last)]
        messages = [{"role": role, "content": content} for role, content in turns if content]
        text: str = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return text.removeprefix(tokenizer.bos_token) if vocabulary.adds_bos else text  # Ollama adds that itself.

    plain = render(None, _QUESTION, _ANSWER, _LAST)
    opening, before_answer, after_answer, closing = _between(plain, _QUESTION, _ANSWER, _LAST)
    try:
        with_system = render(_SYSTEM, _QUESTION, _ANSWER, _LAST)
        padded = render(*(f" {mark} " for mark in (_SYSTEM, _QUESTION, _ANSWER, _LAST)))
    except TemplateError:
        with_system, padded = "", render(None, *(f" {mark} " for mark in (_QUESTION, _ANSWER, _LAST)))

    def words(field: str, mark: str) -> str:
        return f"{{{{ {field} }}}}" if f" {mark} " in padded else f'{{{{ template "trim" {field} }}}}'

    system, start, before_last = words(".System", _SYSTEM), _literal(opening), ""
    if _SYSTEM not in with_system:  # With no system role, the system prompt goes before the first question.
        start += f"{{{{ if .System }}}}{system}\n\n{{{{ end }}}}"
    elif with_system.index(_SYSTEM) < with_system.index(_QUESTION):
        before, after, _ = _between(with_system, _SYSTEM, _QUESTION)
        start = f"{{{{ if .System }}}}{_literal(before)}{system}{_literal(after)}{{{{ else }}}}{start}{{{{ end }}}}"
    else:  # Mistral's template puts the system prompt before the last question.
        after = _literal(_between(with_system, _SYSTEM, _LAST)[1])
        before_last = f"{{{{ if and $last $.System }}}}{words('$.System', _SYSTEM)}{after}{{{{ end }}}}"
    body = (
        f"{start}{{{{ range $i, $_ := .Messages }}}}{{{{ $last := eq (len (slice $.Messages $i)) 1 }}}}"
        f'{{{{ if eq .Role "user" }}}}{before_last}{words(".Content", _QUESTION)}'
        f"{{{{ if $last }}}}{_literal(closing)}{{{{ else }}}}{_literal(before_answer)}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{words(".Content", _ANSWER)}'
        f"{{{{ if not $last }}}}{_literal(after_answer)}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )
    return TRIM + body if 'template "trim"' in body else body


def _between(text: str, *marks: str) -> list[str]:
    """Split `text` at the marks. Raise ValueError unless each mark occurs once, and in order."""
    parts = []
    for mark in marks:
        before, text = text.split(mark)
        parts.append(before)
    return [*parts, text]


def _literal(text: str) -> str:
    """Escape text so that neither Go's templates nor the Modelfile's parser interprets or drops any of it."""
    return "".join(
        character if character == "\n" or (character.isprintable() and character not in '{"') else _escaped(character)
        for character in text
    )


def _escaped(character: str) -> str:
    return f'{{{{ "\\U{ord(character):08x}" }}}}'
