"""Logs of chats with a model, written as their programs write them."""

import pytest

from lowmem_ui import api
from tests.support.examples import assistant, read_rows, system, user

CHAT = [user("Which yeast?"), assistant("Dried.", reasoning_content="It keeps.")]


def said(role, *parts, kind="text", **fields):
    return {"author": {"role": role}, "content": {"content_type": kind, "parts": list(parts)}, **fields}


def chatgpt(*messages):
    """The last message also has a later version, which was not kept."""
    nodes = {str(n): {"message": each, "parent": str(n - 1) if n else None} for n, each in enumerate([None, *messages])}
    nodes["later"] = {"message": said("assistant", "Not kept"), "parent": str(len(messages) - 1)}
    return {"title": "Bread", "mapping": nodes, "current_node": str(len(messages))}


def test_chatgpt_gives_the_kept_branch_without_what_the_page_hides(tmp_path):
    hidden = {"is_visually_hidden_from_conversation": True}
    log = chatgpt(
        said("system", "", metadata=hidden),
        said("user", kind="user_editable_context", metadata={"user_context_message_data": {"about": "Be brief."}}),
        said("user", "Which yeast?"),
        said("assistant", "search(yeast)", recipient="web"),
        said("tool", "Ten results"),
        said("assistant", "A secret", metadata=hidden),
        said("assistant") | {"content": {"content_type": "thoughts", "thoughts": [{"content": "It keeps."}]}},
        said("assistant", '\ue200entity\ue202["food","Dried"]\ue201. \ue200cite\ue202turn0search1\ue201【3†source】'),
    )
    examples, warnings = read_rows(tmp_path, [log, {"title": "Broken"}])
    assert examples == [{"messages": [system("Be brief."), *CHAT]}]
    for counted in ("2 messages (rows.jsonl, line 1) to or from a tool", "the program hides", "written again"):
        assert counted in warnings
    assert "line 2) because it is not a conversation as ChatGPT writes one" in warnings


def test_an_answer_about_a_missing_picture_is_not_taught(tmp_path):
    picture = {"content_type": "image_asset_pointer"}
    talk = [("user", picture), ("assistant", "Nice."), ("user", picture, "Done?"), ("assistant", "No.")]
    log = chatgpt(*(said(*each) for each in [*talk, ("user", "Why?"), ("assistant", "Pale.")]))
    (example,), warnings = read_rows(tmp_path, [log])
    assert example["messages"] == [user("Done?"), assistant("No.", weight=0), user("Why?"), assistant("Pale.")]
    assert "Left out 2 attachments" in warnings


def test_a_tree_that_loops_is_read_once_round(tmp_path):
    log = chatgpt(said("user", "Hi"), said("assistant", "Hello"))
    log["mapping"]["0"]["parent"] = "2"
    assert read_rows(tmp_path, [log])[0] == [{"messages": [user("Hi"), assistant("Hello")]}]


def test_claude_gives_the_latest_branch_with_attachments_as_context(tmp_path):
    blocks = [
        {"type": "thinking", "thinking": "It keeps."},
        {"type": "tool_result", "content": [{"type": "text", "text": "Ten results"}]},
        {"type": "text", "text": "Dried."},
    ]
    attachments = [{"file_name": "recipe.txt", "extracted_content": "Flour"}]
    messages = [
        {"uuid": "a", "sender": "human", "text": "Which yeast?", "attachments": attachments},
        {"uuid": "b", "parent_message_uuid": "a", "sender": "assistant", "text": "Not kept"},
        {"uuid": "c", "parent_message_uuid": "a", "sender": "assistant", "text": "It keeps.Dried.", "content": blocks},
    ]
    examples, warnings = read_rows(tmp_path, [{"uuid": "x", "chat_messages": []}, {"chat_messages": messages}])
    assert examples == [{"messages": [user("recipe.txt:\nFlour\n\nWhich yeast?"), CHAT[1]]}]
    assert "line 1) because the conversation has no question with an answer" in warnings


def test_open_webui_gives_the_kept_branch_and_teaches_no_disliked_answer(tmp_path):
    folded = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n&gt; It keeps.\n</details>\n'
        '<details type="tool_calls" result="Ten results">\n<summary>Tool</summary>\n</details>\nDried.'
    )
    nodes = {
        "a": user("Hi", parentId=None),
        "b": assistant("What?", parentId="a", annotation={"rating": -1}),
        "c": user("Which yeast?", parentId="b"),
        "d": assistant(folded, parentId="c"),
        "e": assistant("Not kept", parentId="c"),
    }
    chat = {"params": {"system": "Be brief."}, "history": {"messages": nodes, "currentId": "d"}}
    expected = [{"messages": [system("Be brief."), user("Hi"), assistant("What?", weight=0), *CHAT]}]
    assert read_rows(tmp_path, [{"id": "x", "chat": chat}])[0] == read_rows(tmp_path, [chat])[0] == expected


@pytest.mark.parametrize("names", [("internal", "visible"), ("data", "data_visible")])
def test_text_generation_webui_gives_what_the_model_saw(names, tmp_path):
    pairs = [["<|BEGIN-VISIBLE-CHAT|>", "Hello."], ["Salt & yeast?", "Apart."], ["Sure?", ""]]
    log = dict(zip(names, [pairs, [["", "Hello."], ["Salt &amp; yeast?", "Apart."]]], strict=True))
    examples, warnings = read_rows(tmp_path, [log])
    assert examples == [{"messages": [assistant("Hello."), user("Salt & yeast?"), assistant("Apart.")]}]
    assert "1 question" in warnings


def line(name, text, **fields):
    return {"name": name, "is_user": name == "Ann", "mes": text, **fields}


def test_sillytavern_gives_the_chosen_swipe_and_its_reasoning(tmp_path):
    log = [
        {"user_name": "unused", "character_name": "unused", "chat_metadata": {}},
        line("Baker", "Morning, {{user}}."),
        line("Ann", "Which yeast?"),
        line("Note", "Hidden", is_system=True),
        line("BAKER ", "Dried.", swipes=["Any.", "Dried."], swipe_id=1, extra={"reasoning": "It keeps."}),
    ]
    examples, warnings = read_rows(tmp_path, log * 2)
    assert examples == [{"messages": [assistant("Morning, Ann."), *CHAT]}] * 2
    assert "the program hides" in warnings


def test_a_group_chat_asks_whose_words_to_learn(tmp_path):
    log = [line("Ann", "Which yeast?"), line("Miller", "Any."), line("Baker", "Dried.")]
    with pytest.raises(api.InputError, match=r'--speaker: .*"Baker"'):
        read_rows(tmp_path, log)
    expected = [user("Ann: Which yeast?\n\nMiller: Any."), assistant("Dried.")]
    assert read_rows(tmp_path, log, speaker="baker")[0] == [{"messages": expected}]
