"""Chat histories and books, written as their programs write them."""

import json
import zipfile
from datetime import datetime, timedelta
from urllib.parse import quote

import pytest
import transformers

from lowmem_ui import api
from lowmem_ui.api import for_page
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.shapes.examples import Examples
from lowmem_ui.data.tokens.rows import IGNORED, TRAINING, RowFile
from lowmem_ui.settings.schema import Recipe
from tests.support.runs import prepare_run

START = datetime(2024, 1, 31, 23, 58)
# Minutes after the start, who, and what. None is an attachment.
TALK = [
    (0, "Bo Lind", "Anyone up?"),
    (1, "Ann", "Yes: just about"),
    (1, "Ann", "Why?"),
    (3, "Bo Lind", "The ferry\n\nleaves - at 5:30"),
    (4, "Bo Lind", None),
    (5, "Bo Lind", "<3"),
    (6, "Ann", "Good night"),
    (721, "Ann", "Made it?"),
    (790, "Bo Lind", "Just"),
]
EXPECTED = [["Yes: just about\nWhy?", "The ferry\n\nleaves - at 5:30\n<3"], ["Made it?", "Just"]]
STAMPS = [
    "%d/%m/%Y, %H:%M - ",
    "%m/%d/%y, %I:%M\u202f%p - ",
    "%d.%m.%y %H:%M - ",
    "%d.%m.%y\u00a0%H:%M\u00a0-\u00a0",
    "%Y-%m-%d %H.%M - ",
    "%Y. %m. %d. %p %I:%M - ",
    "[%d/%m/%Y, %H:%M:%S] ",
    "[%m/%d/%y, %I:%M:%S\u202f%p] ",
    "[%d.%m.%Y klo %H.%M.%S] ",
    "[%H:%M:%S, %d/%m/%y] ",
]


def timed(talk=TALK):
    return [(number, START + timedelta(minutes=each[0]), *each[1:]) for number, each in enumerate(talk)]


def whatsapp(stamp, talk=TALK):
    is_ios = stamp.startswith("[")
    lines = [START.strftime(stamp) + "Ann: \u200e" * is_ios + "Messages and calls are end-to-end encrypted."]
    for _, moment, name, text in timed(talk):
        stub = "\u200eimage omitted" if is_ios else "<Media omitted>"
        edited = " " + "\u200e" * is_ios + "<This message was edited>" if text == "Just" else ""
        lines.append("\u200e" * (is_ios and not text) + f"{moment.strftime(stamp)}{name}: {text or stub}{edited}")
    lines.append(moment.strftime(stamp) + "Bo Lind: " + "\u200e" * is_ios + "You deleted this message")
    return "\r\n".join(lines)


def telegram(talk=TALK):
    messages = [{"id": -1, "type": "service", "date": START.isoformat(), "action": "phone_call", "text": ""}]
    for number, moment, name, text in timed(talk):
        content = [text[:2], {"type": "bold", "text": text[2:]}] if text else ""
        messages.append(
            {
                "id": number,
                "type": "message",
                "date": moment.isoformat(),
                "from": name,
                "from_id": f"user{name}",
                "text": content,
            }
        )
    messages.append({**messages[-1], "forwarded_from": "A channel", "text": "Not their words"})
    return {"name": "Ann", "type": "personal_chat", "id": 1, "messages": messages}


def discord():
    messages = [
        {
            "id": str(number),
            "type": "Reply" if number % 2 else "Default",
            "timestamp": f"{moment.isoformat()}.25+02:00",
            "content": text or "",
            "author": {"id": name, "name": name, "nickname": "Someone"},
        }
        for number, moment, name, text in timed()
    ]
    messages.append({**messages[-1], "type": "ChannelPinnedMessage", "content": "Pinned a message."})
    return {"guild": {"name": "Direct Messages"}, "channel": {"name": "Ann"}, "messages": messages}


EXPORTS = {
    **{stamp: whatsapp(stamp) for stamp in STAMPS},
    "telegram": telegram(),
    "telegram account": {"about": "", "contacts": {"list": []}, "chats": {"list": [{"messages": []}, telegram()]}},
    "discord": discord(),
}


def saved(folder, export, encoding="utf-8"):
    path = folder / ("chat.txt" if isinstance(export, str) else "result.json")
    path.write_bytes((export if isinstance(export, str) else json.dumps(export, indent=1)).encode(encoding))
    return path


def read(path, **settings):
    return [example for _, example in Examples([path], Recipe(**settings), Findings())]


def turns_of(examples):
    return [[turn["content"] for turn in example["messages"]] for example in examples]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", EXPORTS)
def test_every_export_of_one_talk_gives_the_same_chats(kind, encoding, tmp_path):
    assert turns_of(read(saved(tmp_path, EXPORTS[kind], encoding), speaker=" bo  LIND")) == EXPECTED


def test_a_run_learns_the_speakers_words_alone(tiny_model, tmp_path):
    group = [*TALK[:2], (2, "Cy", "Me too"), *TALK[3:]]
    path = saved(tmp_path, whatsapp(STAMPS[0], group))
    assert for_page.speakers(path) == {"Bo Lind": 4, "Ann": 3, "Cy": 1}
    assert turns_of(read(path, speaker="Bo Lind"))[0][0] == "Ann: Yes: just about\nCy: Me too"
    run = prepare_run(tmp_path, tiny_model(), path, speaker="Bo Lind", eval_fraction=0)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(tiny_model()), RowFile(run.data / TRAINING)
    learned = [tokenizer.decode([label for label in row.labels if label != IGNORED]) for row in rows.stream(range(2))]
    assert learned == [f"{chat[1]}<|end|>" for chat in EXPECTED]


@pytest.mark.parametrize(("speaker", "message"), [(None, "is a chat history"), ("Bob", 'Nobody .* called "Bob"')])
def test_the_speaker_is_asked_for_with_the_choices(speaker, message, tmp_path):
    with pytest.raises(api.InputError, match=rf'{message}.*--speaker: .*"Ann" \(4 messages\)'):
        read(saved(tmp_path, telegram()), speaker=speaker)


def test_two_accounts_with_one_name_are_told_apart(tmp_path):
    export = telegram()
    export["messages"][2]["from_id"] = "user7"
    assert set(for_page.speakers(saved(tmp_path, export))) == {"Bo Lind", "Ann (userAnn)", "Ann (user7)"}


@pytest.mark.parametrize("pasted", ["2024-02-14 09:30 - Flight: LH123", "14/02/2024 09:30 - Flight: LH123"])
def test_a_dated_line_inside_a_message_stays_in_it_and_a_name_may_hold_quotes(pasted, tmp_path):
    talk = [(0, "Ann", "When?"), (1, 'Bo "B" Lind', f"Here:\n{pasted}\nBye")]
    chats = read(saved(tmp_path, whatsapp(STAMPS[0], talk)), speaker='Bo "B" Lind')
    assert turns_of(chats) == [["When?", f"Here:\n{pasted}\nBye"]]


def test_two_exports_joined_in_one_file_are_refused_with_the_line(tmp_path):
    with pytest.raises(api.InputError, match="several ways, as at line 14"):
        read(saved(tmp_path, f"{whatsapp(STAMPS[0])}\n{whatsapp(STAMPS[2])}"), speaker="Ann")


def test_in_a_busy_group_the_prompt_is_the_latest_messages(tmp_path):
    talk = [*((0, "Ann", f"{number} " * 20) for number in range(100, 200)), (1, "Bo Lind", "Yes")]
    ((prompt, _),) = turns_of(read(saved(tmp_path, telegram(talk)), speaker="Bo Lind"))
    assert prompt.endswith("199")
    assert 1000 < len(prompt) < 1600


def test_a_diary_with_dates_is_still_text(tmp_path):
    path = saved(tmp_path, "31/01/2024, 23:58 - The ferry left.\n01/02/2024, 08:00 - It came back.")
    assert list(read(path)[0]) == ["text"]


def write_book(path, **more):
    pages = {
        "z": "<h1>One</h1><p>It was\n  <i>dark</i>&#8212;very.<a epub:type='noteref'>1</a></p>"
        "<p>Sea<br/>sky &amp; é</p>",
        "notes": "<p>Outside the reading order.</p>",
        "toc": "<nav><ol><li>One</li></ol></nav>",
        "a é": "<style>p {}</style><div><p>The<span epub:type='pagebreak'>9</span> end.</p></div>",
    }
    items = "".join(
        f"<item id='{name}' href='{quote(name)}.xhtml' media-type='application/xhtml+xml'/>" for name in sorted(pages)
    )
    spine = "".join(f"<itemref idref='{name}' linear='{'no' if name == 'notes' else 'yes'}'/>" for name in pages)
    about = "<dc:title>T</dc:title><dc:identifier id='i'>1</dc:identifier><dc:language>en</dc:language>"
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": "<container xmlns='urn:oasis:names:tc:opendocument:xmlns:container'><rootfiles>"
        "<rootfile full-path='b/c.opf' media-type='application/oebps-package+xml'/></rootfiles></container>",
        "b/c.opf": "<package xmlns='http://www.idpf.org/2007/opf' version='3.0'>"
        f"<metadata xmlns:dc='http://purl.org/dc/elements/1.1/'>{about}</metadata>"
        f"<manifest>{items}</manifest><spine>{spine}</spine></package>",
        **{
            f"b/{name}.xhtml": f"<?xml version='1.0'?><html><head><title>T</title></head><body>{body}</body></html>"
            for name, body in pages.items()
        },
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in (files | more).items():
            if text is not None:
                archive.writestr(name, text)
    return path


def test_a_book_is_read_in_its_order_and_without_markup(tmp_path):
    texts = [example["text"] for example in read(write_book(tmp_path / "Book.EPUB"))]
    assert texts == ["One\n\nIt was dark—very.\n\nSea\nsky & é", "The end."]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"META-INF/encryption.xml": "<CipherReference URI='b/z.xhtml'/>"}, "copy-protected"),
        ({"META-INF/container.xml": ""}, "damaged"),
        ({"b/c.opf": "<package"}, "damaged"),
        ({"b/z.xhtml": None}, "lacks its chapter z.xhtml"),
    ],
)
def test_a_book_that_cannot_be_read_says_why(change, message, tmp_path):
    with pytest.raises(api.InputError, match=message):
        read(write_book(tmp_path / "book.epub", **change))
