"""From rows in the usual shapes to examples: a chat, or a piece of text."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings, Unusable
from lowmem_ui.data.readers.column_names import named_in
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.histories import require_speaker
from lowmem_ui.data.readers.rows import Message, is_chat, is_turn
from lowmem_ui.data.shapes import chats, columns
from lowmem_ui.data.shapes.chats import text_of
from lowmem_ui.data.shapes.columns import Columns, UnclearColumns
from lowmem_ui.errors import InputError
from lowmem_ui.settings.schema import Recipe

_ROWS_TO_FIND_A_SHAPE = 100


class Example(TypedDict):
    """A chat (`messages`) or plain text (`text`). Once tokenised, it also has `input_ids` and `labels`."""

    messages: NotRequired[list[Message]]
    tools: NotRequired[list[dict[str, Any]]]
    text: NotRequired[str]
    rejected: NotRequired["Example"]  # In a preference pair, the same chat with the rejected answer.
    input_ids: NotRequired[list[int]]
    labels: NotRequired[list[int]]


def sides_of(example: Example) -> list[Example]:
    """Return the chosen and the rejected side of a preference pair, or else just the example."""
    return [example, example["rejected"]] if "rejected" in example else [example]


def size_of(example: Example) -> int:
    """Return the number of characters in an example, not counting any rejected side."""
    return len(example.get("text", "")) + sum(len(message["content"]) for message in example.get("messages", []))


class Examples:
    """Yields the examples of some files, as pairs of a place and an example. It can be iterated only once."""

    def __init__(self, paths: Sequence[Path], recipe: Recipe, findings: Findings) -> None:
        names = [path.name for path in paths]
        if len(set(names)) < len(names):
            names = [os.sep.join(path.parts[-2:]) for path in paths]  # noqa: PTH118
        self.files = [DataFile(path, name, recipe, findings) for path, name in zip(paths, names, strict=True)]
        self.columns: dict[str, None] = {}  # The column names seen so far, as an ordered set.
        self._used: set[Columns] = set()
        self._recipe, self._findings, self._named = recipe, findings, named_in(recipe)
        self._num_done = 0

    def share_read(self) -> float:
        done = sum(file.num_bytes for file in self.files[: self._num_done])
        current = sum(file.num_bytes * file.share_read() for file in self.files[self._num_done :][:1])
        return (done + current) / max(sum(file.num_bytes for file in self.files), 1)

    def used_columns(self) -> dict[str, str]:
        """Return the name of the column used for each part, such as the prompt and the answer."""
        return {part: name for found in sorted(self._used, key=repr) for part, name in vars(found).items() if name}

    def speakers(self) -> Counter[str]:
        """Return how many messages each speaker wrote in the chat histories read so far."""
        return sum((file.speakers for file in self.files), Counter())

    def warnings(self) -> list[str]:
        used = {name for found in self._used for name in vars(found).values()}
        unused = [f'"{name}"' for name in self.columns if name not in used]
        return [f"These columns are not used: {', '.join(unused)}."] if unused else []

    def __iter__(self) -> Iterator[tuple[str, Example]]:
        found = False
        for file in self.files:
            for entry in self._of_file(file):
                found = True
                yield entry
            self._num_done += 1
        if speakers := self.speakers():
            require_speaker(self._recipe.speaker, speakers)
        if not found:
            if speakers:
                raise InputError(
                    f"{self._recipe.speaker} never answers anyone in this history. Choose another speaker."
                )
            if self._findings.first_skip:
                raise InputError(f"No row can be learned from. The first is {self._findings.first_skip}.")
            raise InputError(f"{self.files[0].name} is empty. Give a file with at least one example.")

    def _of_file(self, file: DataFile) -> Iterator[tuple[str, Example]]:
        """Yield a file's examples, skipping unusable rows. Raises UnclearColumns if no early row has clear columns."""
        question, has_shape = None, False
        for count, (spot, row) in enumerate(file.rows()):
            place = file.name if spot == "the text" else f"{file.name}, {spot}"
            try:
                if isinstance(row, dict) and not _is_blank(row):
                    found = self._columns_of(row)
                    has_shape = True
                    self._used.add(found)
                    if found.prompt and found.context and not row[found.prompt] and row[found.context]:
                        self._findings.add("The context stands in for an empty question in {}.", place, "row")
                    yield place, self._finished(place, _example(found, row))
                elif not _is_blank(row):
                    yield place, self._finished(place, _bare_example(row))
            except UnclearColumns as error:
                question = question or UnclearColumns(f"{place}: {error}{_hint(file)}", setting=error.setting)
                if not has_shape and count >= _ROWS_TO_FIND_A_SHAPE:
                    break
                self._findings.skip(place, f"its fields ({', '.join(row)[:100]}) do not make an example")
            except Unusable as reason:
                self._findings.skip(place, str(reason))
        if question and not has_shape:
            raise question

    def _columns_of(self, row: dict[str, Any]) -> Columns:
        if len(self.columns) < 100:
            self.columns |= dict.fromkeys(row)
        try:
            return columns.choose(tuple(row), self._named, self._recipe.wants_pairs)
        except UnclearColumns:
            holding_chats = [name for name, value in row.items() if is_chat(value)]
            if len(holding_chats) != 1 or self._named or self._recipe.wants_pairs:
                raise
            return Columns(chat=holding_chats[0])

    def _finished(self, place: str, example: Example, *, is_counted: bool = True) -> Example:
        if "text" in example:
            if not example["text"].strip():
                raise Unusable("the text is empty")
            return example
        if "rejected" in example:
            self._finished(place, example["rejected"], is_counted=False)
        messages = example["messages"]
        if size_of(example) > limits.ROW_CHARACTERS:
            raise limits.too_long(place)
        answers = [message for message in messages if message["role"] == "assistant"]
        num_empty = sum(not (answer["content"].strip() or "tool_calls" in answer) for answer in answers)
        if num_empty == len(answers):
            raise Unusable("the answer is empty" if answers else "the chat has no assistant turn")
        if num_empty and is_counted:
            self._findings.add("Some answers are empty, and are not learned, in {}.", place, "chat")
        if self._recipe.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._recipe.system_prompt})
        elif self._recipe.system_prompt and is_counted:
            self._findings.add("The system prompt that you set is not used for {} with their own.", place, "chat")
        return example


def _example(found: Columns, row: dict[str, Any]) -> Example:
    def cell(name: str | None) -> Any:
        return row[name] if name else None

    if found.text:
        return {"text": text_of(row[found.text])}
    if found.chosen and not found.rejected:
        return _example(_for_one_answer(found, found.chosen, row), row)
    if found.chosen:
        return _preference(
            *(_example(_for_one_answer(found, name, row), row) for name in (found.chosen, found.rejected))
        )
    if found.chat:
        messages = chats.messages_of(row[found.chat])
    else:
        messages = _history(cell(found.history)) + _exchange(*map(cell, (found.prompt, found.context, found.answer)))
    if (system := text_of(cell(found.system))).strip() and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = chats.tools_of(cell(found.tools))
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _for_one_answer(found: Columns, name: str | None, row: dict[str, Any]) -> Columns:
    """Return the columns for one side of a preference pair, whose answer is in the column `name`.

    That column may hold a whole chat, which then supplies its own prompt.
    """
    value, others = row[name or ""], replace(found, chosen=None, rejected=None)
    if is_chat(value) and chats.messages_of(value)[0]["role"] != "assistant":
        return replace(others, chat=name)
    return replace(others, answer=name)


def _preference(chosen: Example, rejected: Example) -> Example:
    """Join two chats into a preference pair. Earlier answers that both share are context, and are not learned."""
    if chosen == rejected:
        raise Unusable("its chosen and rejected answers are the same")
    for ours, theirs in zip(chosen["messages"], rejected["messages"], strict=False):
        if ours != theirs:
            if (ours["role"], theirs["role"]) != ("assistant", "assistant"):
                raise Unusable("its chosen and rejected chats have different prompts")
            break
        if ours["role"] == "assistant":
            ours["weight"] = theirs["weight"] = 0
    return {**chosen, "rejected": rejected}


def _exchange(prompt: Any, context: Any, answer: Any) -> list[Message]:
    if is_chat(prompt):
        asked = chats.messages_of(prompt)
    else:
        question = "\n\n".join(part for part in (text_of(prompt), text_of(context)) if part.strip())
        if not question:
            raise Unusable("the question is empty")
        asked = [{"role": "user", "content": question}]
    answer = [answer] if is_turn(answer) else answer
    return asked + (
        chats.messages_of(answer) if is_chat(answer) else [{"role": "assistant", "content": text_of(answer)}]
    )


def _history(value: Any) -> list[Message]:
    """Convert Alpaca's history column, which holds earlier pairs of a question and an answer, to messages."""
    pairs = chats.decoded(value, "the history") if value else []
    if is_chat(pairs):
        return chats.messages_of(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unusable("the history is not a list of pairs of a question and an answer")
    return [message for question, answer in pairs for message in _exchange(question, None, answer)]


def _bare_example(row: Any) -> Example:
    if isinstance(row, str):
        return {"text": text_of(row)}
    if is_chat(row):
        return {"messages": chats.messages_of(row)}
    raise Unusable('it should be an object with named fields, such as {"question": "...", "answer": "..."}')


def _is_blank(row: Any) -> bool:
    values = row.values() if isinstance(row, dict) else [row]
    return all(value is None or value == [] or (isinstance(value, str) and not value.strip()) for value in values)


def _hint(file: DataFile) -> str:
    is_guess = file.name.lower().endswith((".txt", ".text")) and "table" in file.description
    return " If this is prose and not a table, add --read-as text." if is_guess else ""
