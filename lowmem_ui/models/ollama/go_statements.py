"""Translates a parsed Go template into Jinja, one statement for another.

Tools, images and thinking count as absent, and a branch that needs one is left out with whatever it holds.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from lowmem_ui.models.ollama.go_syntax import Call, Expression, Name, Node

_ROOT, _NOTHING = "$", '""'
_ABSENT = {
    ".Tools", ".Suffix", ".Think", ".ThinkLevel", ".IsThinkSet", ".Prompt", ".Response", ".Messages", ".Thinking",
    ".Images", ".ToolCalls", ".ToolName", ".ToolCallID",
}  # fmt: skip
_OF_A_MESSAGE = {".Role": "role", ".Content": "content"}
_CONSTANTS = {".": _ROOT, "$": _ROOT, "true": "true", "false": "false", "nil": "none"}
_FUNCTIONS = {
    ("not", 1): "(not {})", ("len", 1): "({} | length)", ("index", 2): "{}[{}]", ("slice", 1): "{}",
    ("slice", 2): "{}[{}:]", ("slice", 3): "{}[{}:{}]", ("ne", 2): "({} != {})", ("lt", 2): "({} < {})",
    ("le", 2): "({} <= {})", ("gt", 2): "({} > {})", ("ge", 2): "({} >= {})",
    ("currentDate", 0): 'strftime_now("%Y-%m-%d")', ("currentDate", 1): 'strftime_now("%Y-%m-%d")',
}  # fmt: skip


def quoted(text: str) -> str:
    """Return a Jinja string, using only the escapes that llama.cpp's Jinja knows too."""
    return '"' + text.translate({ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n", ord("\r"): r"\r"}) + '"'


def trimmed(value: str) -> str:
    return value + ".strip(" + quoted(" \t\n\v\f\r") + ")"


def statements(nodes: Sequence[Node], fields: Mapping[str, str]) -> list[str]:
    """Return lines of Jinja. They need a namespace called `go`, and take the root's `fields` from the given places."""
    return list(_Translation(fields).lines(nodes, _CONSTANTS))


class _Translation:
    """A scope maps each of Go's names to Jinja. Variables live in a namespace, since a loop would forget any other."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields, self._numbers = fields, itertools.count()

    def lines(self, nodes: Sequence[Node], outer: Mapping[str, str]) -> Iterator[str]:
        scope = dict(outer)
        for node in nodes:
            if node.kind in ("break", "continue"):
                yield f"{{%- {node.kind} %}}"
                continue
            value = self._value(node.value, scope)
            if value == _ROOT:
                raise ValueError("it uses all of its input as one value")
            if node.kind == "print":
                yield f"{{{{- {value} }}}}"
            elif node.kind == "set":
                yield from self._assign(node, [value], scope)
            elif value == _NOTHING and not node.variables:
                yield from self.lines(node.otherwise, scope)
            else:
                yield from (self._loop if node.kind == "range" else self._branch)(node, value, dict(scope))

    def _assign(self, node: Node, values: Sequence[str], scope: dict[str, str]) -> Iterator[str]:
        """Give the node's variables the last of the values."""
        if len(node.variables) > len(values) or not all(re.fullmatch(r"\$\w+", name) for name in node.variables):
            raise ValueError(f"it cannot set {', '.join(node.variables)}")
        for name, value in zip(reversed(node.variables), reversed(values), strict=False):
            if node.declares:
                scope[name] = f"go.v{next(self._numbers)}"
            yield f"{{%- set {self._value(Name(name), scope)} = {value} %}}"

    def _branch(self, node: Node, value: str, scope: dict[str, str]) -> Iterator[str]:
        yield from self._assign(node, [value], scope)
        if node.kind == "with":  # The body may assign to what the value was made of.
            dot = f"go.v{next(self._numbers)}"
            yield f"{{%- set {dot} = {value} %}}"
        yield f"{{%- if {scope[node.variables[0]] if node.variables else value} %}}"
        if value != _NOTHING:
            yield from self.lines(node.body, {**scope, ".": dot} if node.kind == "with" else scope)
        if node.otherwise:
            yield "{%- else %}"
            yield from self.lines(node.otherwise, scope)
        yield "{%- endif %}"

    def _loop(self, node: Node, value: str, scope: dict[str, str]) -> Iterator[str]:
        if node.otherwise:  # Jinja's own `else` also runs after a loop whose every round was cut short.
            yield f"{{%- if not {value} %}}"
            yield from self.lines(node.otherwise, scope)
            yield "{%- endif %}"
        if value != _NOTHING:
            item = f"item{next(self._numbers)}"
            yield f"{{%- for {item} in {value} %}}"
            yield from self._assign(node, ["loop.index0", item], scope)
            yield from self.lines(node.body, {**scope, ".": item})
            yield "{%- endfor %}"

    def _value(self, value: Expression, scope: Mapping[str, str]) -> str:
        match value:
            case str():
                return quoted(value)
            case int():
                return str(value)
            case Name(name):
                if name not in scope:
                    raise ValueError(f"it uses {name}, which it has not set")
                return scope[name]
            case Call(name, (holder,)) if name.startswith("."):
                return self._field(name, self._value(holder, scope))
            case Call("printf", (str(layout), *arguments)):
                return _formatted(layout, [self._value(each, scope) for each in arguments])
            case Call("template", ("trim", text)):
                return trimmed(self._value(text, scope))
        return _call(value.name, [self._value(each, scope) for each in value.arguments])

    def _field(self, name: str, holder: str) -> str:
        if holder == _ROOT and name in self._fields:
            return self._fields[name]
        if name in _ABSENT or holder == _NOTHING:
            return _NOTHING
        if holder == _ROOT or name not in _OF_A_MESSAGE:
            raise ValueError(f"it uses the field {name}, which is not known here")
        return f"{holder}.{_OF_A_MESSAGE[name]}"


def _call(name: str, values: list[str]) -> str:
    if name == "and" and _NOTHING in values:
        return _NOTHING
    if name == "or" and set(values) == {_NOTHING}:
        return _NOTHING
    if name in ("and", "or") and values:
        return f"({f' {name} '.join(values)})"
    if name == "eq" and len(values) > 1:
        return f"({' or '.join(f'{values[0]} == {other}' for other in values[1:])})"
    if name == "print":
        return _formatted("%v" * len(values), values)
    if (name, len(values)) not in _FUNCTIONS:
        raise ValueError(f"it calls {name} in a way that has no translation here")
    return _FUNCTIONS[name, len(values)].format(*values)


def _formatted(layout: str, values: list[str]) -> str:
    texts = re.split("%[svd]", layout)
    if len(texts) != len(values) + 1 or "%" in "".join(texts):
        raise ValueError(f"it calls printf with {layout!r}, which has no translation here")
    parts = [part for value, text in zip(values, texts[1:], strict=True) for part in (value, quoted(text))]
    return f"({' ~ '.join([quoted(texts[0]), *parts])})"
