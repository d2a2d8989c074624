"""From files to examples, and from examples to labels."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowmem_ui import api
from lowmem_ui.data.encode import Encoder
from lowmem_ui.data.tokenizer import load_tokenizer
from lowmem_ui.data.tokens import IGNORED
from tests.support.models import CHATML, byte_tokenizer

ROWS = [
    {"instruction": "Переведи на французский язык, пожалуйста.", "input": "Доброе утро", "output": "Это очень просто."},
    {"instruction": "Сколько будет два плюс два?", "input": None, "output": 4},
]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in [
        (f"{ROWS[0]['instruction']}\n\n{ROWS[0]['input']}", ROWS[0]["output"]),
        (ROWS[1]["instruction"], "4"),
    ]
]
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TEMPLATES = {
    "chatml": CHATML,
    "trimming, with a BOS and a space before the end": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
        "{% else %}{{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
    ),
    "thinking in the last turn only": CHATML.replace(
        "{{ message.content }}", "{% if loop.last %}<think>\n\n</think>\n\n{% endif %}{{ message.content }}"
    ),
    "none": None,
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", ARRAY.encode()),
        ("a.jsonl", LINES.encode()),
        ("a.JSON", f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", ARRAY.encode("utf-16")),
        ("a.json", ARRAY.encode("cp1251")),
        ("a.json", ARRAY.replace('"output"', '" Output"').encode()),
        ("a.jsonl", "\n".join(map(json.dumps, CHATS)).encode()),
    ],
)
def test_a_file_gives_the_same_examples_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(api.examples(f'"{tmp_path / name}"')) == CHATS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", " \n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b",}', "line 2, column"),
        ("a.jsonl", '{"text": "a"}\n\n{"q": "b", "a": "c"}', "line 3 has the fields q, a"),
        ("a.json", '[{"text": "a"}, 7]', "row 2: 7 should be an object"),
        ("a.json", '[{"messages": [{"role": "narrator", "content": "x"}]}]', "row 1: each message needs"),
        ("a.json", '[{"text": "\\ud83d"}]', "half of an emoji"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.docx", "text", "Save it as .json"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_place(name, content, message, tmp_path):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(api.InputError, match=message):
        list(api.examples(tmp_path / name))


def encoder_for(folder, template=CHATML, max_length=1024):
    byte_tokenizer(template).save_pretrained(folder)
    return Encoder(load_tokenizer(folder), max_length)


def learned_text(encoder, example):
    return encoder.tokenizer.decode([label for label in example["labels"] if label != IGNORED])


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_the_answers_and_their_end_tokens_are_learned(kind, tmp_path):
    encoder = encoder_for(tmp_path, TEMPLATES[kind])
    words = st.text("ab é模\n<|#", min_size=1, max_size=8).map(str.strip).filter(bool)

    @given(st.lists(st.tuples(words, words), min_size=1, max_size=3))
    def check(turns):
        messages = [
            {"role": role, "content": text}
            for turn in turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        (example,) = encoder.encode("here", {"messages": messages})
        assert example["input_ids"] == encoder.tokenizer.apply_chat_template(messages)["input_ids"]
        ending = " <|end|>" if "space" in kind else "<|end|>"
        assert learned_text(encoder, example) == "".join(answer + ending for _, answer in turns)

    check()


def test_no_end_token_is_taught_at_a_cut(tmp_path):
    encoder = encoder_for(tmp_path, max_length=25)
    (example,) = encoder.encode(
        "here", {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "abcdefgh"}]}
    )
    assert (learned_text(encoder, example), encoder.num_cut) == ("abcd", 1)


def test_text_is_split_into_windows_that_lose_nothing_and_end_once(tmp_path):
    encoder, text = encoder_for(tmp_path, max_length=16), "The sea was calm that night, and nobody slept."
    windows = list(encoder.encode("here", {"text": text}))
    assert [len(window["input_ids"]) for window in windows] == [16, 16, 15]
    assert "".join(window["text"] for window in windows) == text
    assert "".join(encoder.tokenizer.decode(window["input_ids"]) for window in windows) == f"{text}<|end|>"
