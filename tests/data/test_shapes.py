"""Whatever a row holds is learned, is context, or is named in a warning."""

import csv
import json

import numpy as np
import pytest

from lowmem_ui.data.shapes.examples import size_of
from tests.support.examples import assistant, examples_in, read_rows, system, user

ASK, GOOD, BAD = user("Which yeast?"), assistant("Dried."), assistant("Any.")
WHY = "It keeps longer."
PAIR = {"messages": [ASK, GOOD], "rejected": {"messages": [ASK, BAD]}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def read_table(folder, rows, **settings):
    with (path := folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return examples_in(path, **settings)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, {**GOOD, "thinking": WHY}]},
        {"messages": [ASK, {**GOOD, "reasoning": WHY, "reasoning_details": [{"type": "reasoning.text", "text": WHY}]}]},
        {"messages": [ASK, assistant([{"type": "thinking", "thinking": WHY}, text("Dried.")])]},
        {"messages": [ASK, assistant([{"type": "thinking", "thinking": [text(WHY)]}, text("Dried.")])]},
        {"messages": [ASK, assistant([{"type": "reasoning", "value": WHY}, {"type": "text", "value": "Dried."}])]},
        {"messages": [ASK, assistant(WHY, channel="analysis"), {**GOOD, "channel": "final"}]},
        {"messages": [ASK, {"type": "reasoning", "summary": [{"type": "summary_text", "text": WHY}]}, GOOD]},
        {"contents": [ASK, {"role": "model", "parts": [{"text": WHY, "thought": True}, {"text": "Dried."}]}]},
        {"messages": [ASK, GOOD], "reasoning": WHY},
        {"Question": "Which yeast?", "Complex_CoT": WHY, "Response": "Dried."},
    ],
)
def test_reasoning_is_kept_wherever_it_is_written(row, tmp_path):
    (example,), warnings = read_rows(tmp_path, [row])
    assert (example, warnings) == ({"messages": [ASK, {**GOOD, "reasoning_content": WHY}]}, "")
    assert size_of(example) == len(f"Which yeast?Dried.{WHY}")


@pytest.mark.parametrize("switch", ["on", "high", True])
def test_a_switch_is_not_taken_for_reasoning(switch, tmp_path):
    examples, warnings = read_rows(tmp_path, [{"messages": [ASK, GOOD], "reasoning": switch}])
    assert (examples, warnings) == ([{"messages": [ASK, GOOD]}], 'These columns are not used: "reasoning".')


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "1.0", "0.0"),
        ("label", "WAHR", "FALSCH"),
        ("kto_tag", "yes", "no"),
        ("rating", 1, -1),
        ("feedback", "👍", "👎"),
        ("is_bad", 0, 1),
        ("rejected", False, True),
    ],
)
@pytest.mark.parametrize("read", [read_rows, read_table])
def test_an_answer_labelled_bad_is_skipped_with_a_warning(name, good, bad, read, tmp_path):
    for shape in (lambda turn: {"q": "Which yeast?", "a": turn["content"]}, lambda turn: {"messages": [ASK, turn]}):
        examples, warnings = read(tmp_path, [shape(BAD) | {name: bad}, shape(GOOD) | {name: good}])
        assert examples == [{"messages": [ASK, GOOD]}]
        assert f'"{name}" marks the answer as bad' in warnings
        assert "not used" not in warnings


@pytest.mark.parametrize(
    "classes",
    [[(0, "negative"), (1, "positive")], [(0, "ham"), (1, "spam")] * 2, [(0, "Rye."), (1, "Oat."), (2, "Spelt.")]],
)
def test_the_label_of_a_class_skips_nothing(classes, tmp_path):
    rows = [{"input": f"Note {n}", "output": name, "label": label} for n, (label, name) in enumerate(classes)]
    examples, warnings = read_rows(tmp_path, rows)
    assert (len(examples), warnings) == (len(rows), 'These columns are not used: "label".')
    assert len(read_rows(tmp_path, rows, prompt_column="input", answer_column="label")[0]) == len(rows)


@pytest.mark.parametrize(
    "turn",
    [
        *({**BAD, name: False} for name in ("train", "Training", "loss")),
        *({**BAD, "loss_weight": value} for value in (0.0, "0", "False")),
        {**BAD, "masked": True},
        assistant([text("Any.", train=False)]),
    ],
)
def test_a_marked_turn_is_context(turn, tmp_path):
    examples, warnings = read_rows(tmp_path, [{"messages": [ASK, turn, ASK, {**GOOD, "train": True}]}])
    assert (examples, warnings) == ([{"messages": [ASK, {**BAD, "weight": 0}, ASK, GOOD]}], "")


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"weight": 0.5}, "A weight other than 0 or 1"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}, "Marks on part of an answer"),
        ({"mood": "calm", "audio": None, "notes": []}, 'These fields inside messages are not used: "mood".'),
        ({"train": "perhaps"}, 'not used: "train"'),
    ],
)
def test_what_cannot_be_followed_in_a_message_is_warned_of(fields, warning, tmp_path):
    examples, warnings = read_rows(tmp_path, [{"messages": [ASK, GOOD | fields]}])
    assert examples == [{"messages": [ASK, GOOD]}]
    assert warning in warnings


@pytest.mark.parametrize("written", [json.dumps, repr, lambda turns: str(np.array(turns)), lambda t: repr(np.array(t))])
def test_chats_in_cells_are_read_however_they_were_printed(written, tmp_path):
    ask = user("It's {'a'} {\"b\"}, nan\nor array(1)?")
    row = {"prompt": ask["content"], "chosen": written([ask, GOOD]), "rejected": written([ask, BAD])}
    cut_off = row | {"chosen": row["chosen"][:-5]}
    examples, warnings = read_table(tmp_path, [row, cut_off])
    assert examples == [{"messages": [ask, GOOD], "rejected": {"messages": [ask, BAD]}}]
    assert "because the chat in a cell" in warnings


@pytest.mark.parametrize(
    "answer", ['{"role": "admin", "text": "Hi"}', json.dumps([user("Hi")]), "User: Hi\nAssistant: Yo"]
)
def test_an_answer_that_only_resembles_a_chat_stays_as_typed(answer, tmp_path):
    assert read_table(tmp_path, [{"q": "Which yeast?", "a": answer}])[0] == [{"messages": [ASK, assistant(answer)]}]


@pytest.mark.parametrize(
    "fields",
    [
        {"systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]}},
        {"system_instruction": {"parts": [{"text": "Be brief."}]}},
        {"system": [text("Be brief.")]},
    ],
)
def test_a_system_instruction_is_the_system_prompt(fields, tmp_path):
    row = {**fields, "contents": [{"parts": [{"text": "Which yeast?"}]}, GOOD]}
    assert read_rows(tmp_path, [row]) == ([{"messages": [system("Be brief."), ASK, GOOD]}], "")
    assert "system column is not used" in read_rows(tmp_path, [{**fields, "messages": [system("No."), ASK, GOOD]}])[1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, GOOD], "rejected_response": "Any."},
        {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
        {"chosen_messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
        {"query": "Which yeast?", "response": "Dried.", "rejected_response": "Any."},
        {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"contents": [ASK], "completions": [{"score": 0, "completion": BAD}, {"score": 1, "completion": GOOD}]},
        {"prompt": "\n\nHuman: Which yeast?\n\nAssistant:", "chosen": " Dried.", "rejected": " Any."},
        *(
            {"chosen": f"{opening} Dried.", "rejected": f"{opening} Any."}
            for opening in ("\n\nHuman: Which yeast?\n\nAssistant:", "### Human: Which yeast?### Assistant:")
        ),
    ],
)
def test_every_way_to_write_a_pair_gives_the_pair(row, tmp_path):
    assert read_rows(tmp_path, [row]) == ([PAIR], "")
    assert read_rows(tmp_path, [row], method="sft")[0] == [{"messages": [ASK, GOOD]}]


def test_only_the_last_answer_of_a_chat_is_set_against_the_rejected_one(tmp_path):
    (pair,), _ = read_rows(tmp_path, [{"messages": [ASK, BAD, ASK, GOOD], "rejected_response": "Any."}])
    shared = [ASK, {**BAD, "weight": 0}, ASK]
    assert pair == {"messages": [*shared, GOOD], "rejected": {"messages": [*shared, BAD]}}
    assert read_rows(tmp_path, [{"messages": [ASK, GOOD], "rejected_response": None}])[0] == [{"messages": [ASK, GOOD]}]


SCHEMA, CALL = {"type": "object"}, {"name": "stock", "arguments": {"item": "yeast"}}


@pytest.mark.parametrize(
    ("call", "result", "tool"),
    [
        (
            assistant([{"type": "tool_use", "name": "stock", "input": CALL["arguments"]}]),
            user([{"type": "tool_result", "content": [text('{"left": 3}')]}]),
            {"name": "stock", "input_schema": SCHEMA},
        ),
        (
            {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": CALL["arguments"]}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"left": 3}}}]},
            {"functionDeclarations": [{"name": "stock", "parameters": SCHEMA}]},
        ),
        (
            assistant([{"type": "tool_call", "value": json.dumps(CALL)}]),
            {"role": "tool", "content": [{"type": "text", "value": '{"left": 3}'}]},
            {"name": "stock", "parameters": SCHEMA},
        ),
        (
            {"type": "function_call", **CALL},
            {"type": "function_call_output", "output": '{"left": 3}'},
            {"type": "function", "name": "stock", "parameters": SCHEMA},
        ),
    ],
)
def test_calls_and_results_among_the_parts_become_turns(call, result, tool, tmp_path):
    (example,), warnings = read_rows(tmp_path, [{"messages": [ASK, call, result, GOOD], "tools": [tool]}])
    called = assistant("", tool_calls=[{"type": "function", "function": CALL}])
    assert example["messages"] == [ASK, called, {"role": "tool", "content": '{"left": 3}'}, GOOD]
    assert example["tools"] == [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]
    assert not warnings


@pytest.mark.parametrize("names", ["Frage Antwort", "Question Réponse", "Вопрос Ответ", "问题 回答", "प्रश्न उत्तर"])
def test_columns_are_known_in_other_languages(names, tmp_path):
    row = dict(zip(names.split(), ["Which yeast?", "Dried."], strict=True))
    assert read_table(tmp_path, [row])[0] == [{"messages": [ASK, GOOD]}]


def test_a_short_answer_that_kto_data_calls_bad_is_not_taken_for_a_class(tmp_path):
    rows = [{"prompt": f"Is it {word}?", "completion": word, "label": word == "Yes"} for word in ("Yes", "No")]
    assert [each["messages"][-1]["content"] for each in read_rows(tmp_path, rows)[0]] == ["Yes"]
