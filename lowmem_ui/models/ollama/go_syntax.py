"""Parses the part of Go's text/template language that chat templates are written in. Anything else is a ValueError."""

import ast
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

_SPACE = " \t\r\n"
_STRING = r'"(?:[^"\\\n]|\\[abfnrtv"\\]|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8})*"|`[^`]*`'
_OPENING = re.compile(rf"\{{\{{(-[{_SPACE}])?(/\*.*?\*/)?", re.DOTALL)
_CLOSING = re.compile(rf"[{_SPACE}]*?([{_SPACE}]-)?\}}\}}")
_WORD = re.compile(rf"[{_SPACE}]*({_STRING}|:=|[=,|(]|\)(?:\.\w+)*|-?\d+|[$.]?\w+(?:\.\w+)*|\$(?:\.\w+)*|\.)")
_BLOCKS = ("if", "with", "range")


@dataclass(frozen=True)
class Call:
    """A function with its arguments. Taking a field is the function `.Name` of what holds it."""

    name: str
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Name:
    """A variable such as `$i`, the dot, or a constant such as `true`."""

    name: str


Expression = Call | Name | str | int


@dataclass
class Node:
    kind: str  # It is "print", "set", "break", "continue" or one of _BLOCKS.
    value: Expression = ""
    variables: tuple[str, ...] = ()
    declares: bool = True  # Whether the variables are new (:=) or assigned to (=).
    body: list["Node"] = field(default_factory=list)
    otherwise: list["Node"] = field(default_factory=list)


def parse(template: str) -> list[Node]:
    nodes, ending = _nodes(_pieces(template))
    if ending:
        raise ValueError(f"it has an {{{{ {ending[0]} }}}} that belongs to nothing")
    return nodes


def _pieces(template: str) -> Iterator[str | deque[str]]:
    """Yield each literal text, trimmed as its neighbours ask, and the words of each action."""
    at, trims = 0, False
    while True:
        opening = _OPENING.search(template, at)
        text = template[at : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trims else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield text
        if not opening:
            return
        at, words = opening.end(), deque[str]()
        while not (closing := _CLOSING.match(template, at)):
            if not (word := _WORD.match(template, at)):
                raise ValueError(f"it cannot be read at {template[opening.start() : at + 20]!r}")
            words.append(word[1])
            at = word.end()
        at, trims = closing.end(), bool(closing[1])
        if words:
            yield words


def _nodes(pieces: Iterator[str | deque[str]]) -> tuple[list[Node], deque[str]]:
    """Read up to the next `else` or `end`, and return that action's words too."""
    nodes = []
    for piece in pieces:
        if isinstance(piece, str):
            nodes.append(Node("print", piece))
        elif piece[0] in ("else", "end"):
            return nodes, piece
        elif piece[0] in _BLOCKS:
            nodes.append(_block(piece, pieces))
        elif piece[0] in ("break", "continue"):
            nodes.append(Node(piece[0]))
        elif piece[0] in ("define", "block"):
            raise ValueError("it defines templates of its own")
        else:
            nodes.append(_action(piece))
    return nodes, deque()


def _block(words: deque[str], pieces: Iterator[str | deque[str]]) -> Node:
    kind = words.popleft()
    node = _action(words)
    node.kind = kind
    node.body, ending = _nodes(pieces)
    if ending and ending[0] == "else":
        ending.popleft()
        if ending and ending[0] in _BLOCKS:  # An `else if` shares its `end` with the first `if`.
            node.otherwise = [_block(ending, pieces)]
            return node
        node.otherwise, ending = _nodes(pieces)
    if list(ending) != ["end"]:
        raise ValueError(f"one {{{{ {kind} }}}} lacks its {{{{ end }}}}")
    return node


def _action(words: deque[str]) -> Node:
    node = Node("print")
    if sign := next((word for word in words if word in (":=", "=")), None):
        variables = tuple(word for word in iter(words.popleft, sign) if word != ",")
        node = Node("set", variables=variables, declares=sign == ":=")
    node.value = _pipeline(words)
    if words:
        raise ValueError("it closes a bracket that was not opened")
    return node


def _pipeline(words: deque[str], *piped: Expression) -> Expression:
    """Read up to a closing bracket. What comes through a `|` is the last argument of what follows."""
    function = words.popleft() if words and _is_function(words[0]) else None
    operands = []
    while words and words[0][0] not in "|)":
        operands.append(_operand(words))
    operands += piped
    if not function and len(operands) != 1:
        raise ValueError("it has an action that is neither one value nor a call of a function")
    value = Call(function, tuple(operands)) if function else operands[0]
    if words and words[0] == "|":
        words.popleft()
        return _pipeline(words, value)
    return value


def _operand(words: deque[str]) -> Expression:
    word = words.popleft()
    if word[0] in '"`':
        return str(ast.literal_eval(word)) if word[0] == '"' else word[1:-1].replace("\r", "")
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    if word == "(":
        value = _pipeline(words)
        if not words:
            raise ValueError("it opens a bracket that is not closed")
        word = words.popleft()
    else:
        value = Call(word, ()) if _is_function(word) else Name(word.partition(".")[0] or ".")
    for name in re.findall(r"\.\w+", word):
        value = Call(name, (value,))
    return value


def _is_function(word: str) -> bool:
    return word[0].isalpha() and word not in ("true", "false", "nil")
