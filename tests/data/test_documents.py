"""A PDF, a Word document or a web page gives the text that a person would read, and says what it leaves out."""

import pytest

from lowmem_ui import api
from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.shapes.examples import Examples
from lowmem_ui.settings.schema import Recipe
from tests.support.documents import PICTURE, docx, epub, paragraph, pdf, printed, xlsx


@pytest.fixture
def read(tmp_path):
    """Return a file's paragraphs, and its warnings."""

    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        examples = list(Examples([tmp_path / name], Recipe(**settings), findings := Findings()))
        return "\n\n".join(example["text"] for _, example in examples).split("\n\n"), "\n".join(findings.warnings())

    return read


PAGES = [
    [
        "   The keeper was a long-serving man, and the har-",
        "bour knew him by his lamp and by his yellow coat.",
        "   He rose at five and climbed the stairs, as his",
    ],
    [
        "Aunt Mary had done, who was the island's most long-",
        "serving keeper.",
        "",
        "Ships came from the north, and some from the Anglo-",
        "Norman isles, with cargoes of both pre-war and post-",
    ],
    ["war tea, which was drunk at once.", "", "Nobody paid for it."],
]
STORY = [
    "The keeper was a long-serving man, and the harbour knew him by his lamp and by his yellow coat.",
    "He rose at five and climbed the stairs, as his Aunt Mary had done, who was the island's most long-serving keeper.",
    "Ships came from the north, and some from the Anglo-Norman isles, with cargoes of both pre-war and postwar tea, "
    "which was drunk at once.",
    "Nobody paid for it.",
]


@pytest.mark.parametrize(
    ("heads", "feet"),
    [
        (["The Lighthouse"] * 3, ["7", "8", "9"]),
        (["7  Mornings", "8  Ships", "9  Tea"], [""] * 3),
        ([""] * 3, ["ix", "x", "xi"]),
        (["", "The Lighthouse", "The Lighthouse"], [f"Draft, page {n} of 3" for n in (1, 2, 3)]),
    ],
)
@pytest.mark.parametrize("turn", [b"", b"0 1 -1 0 792 0 cm\n"], ids=["upright", "turned"])
def test_a_pdf_loses_its_furniture_and_is_joined_into_paragraphs(heads, feet, turn, read):
    pages = zip(heads, PAGES, feet, strict=True)
    drawings = [turn + printed([head], 550) + printed(body, 500) + printed([foot], 40) for head, body, foot in pages]
    paragraphs, warnings = read("a.pdf", pdf(drawings))
    assert paragraphs == STORY
    assert "Running heads, feet and page numbers are left out of 1 file (a.pdf)" in warnings


def test_a_pdf_keeps_headings_that_count_the_pages_and_text_that_only_repeats(read):
    words = ["Sand.", "Salt.", "Wind."]
    pages = [printed([f"Chapter {n}"], 740, size=16) + printed([word * 4]) for n, word in enumerate(words, 1)]
    assert read("a.pdf", pdf(pages))[0][::2] == ["Chapter 1", "Chapter 2", "Chapter 3"]
    assert read("a.pdf", pdf([printed(["Sand."])] * 3)) == (["Sand."] * 3, "")


def test_a_paragraph_runs_on_past_a_footnote_and_into_the_next_column(read):
    left = printed(["The tide went out so far that", "we could walk to the wreck of"])
    right = printed(["Saint Anne and back before the", "water came in."], left=320)
    assert read("a.pdf", pdf([left + printed(["1 In March."], 100, size=7) + right]))[0] == [
        "The tide went out so far that we could walk to the wreck of Saint Anne and back before the water came in.",
        "1 In March.",
    ]


def test_the_pages_of_a_pdf_that_have_no_text_are_named(read):
    paragraphs, warnings = read("a.pdf", pdf([printed(["Sand."]), PICTURE, printed(["Salt."]), PICTURE]))
    assert paragraphs == ["Sand.", "Salt."]
    assert "no text on 2 pages (a.pdf, page 2, page 4)" in warnings


def test_a_word_document_gives_its_paragraphs_and_tables_in_order(read):
    rows = [("Tea", "", "2"), ("Rum", "dark", "5")]
    table = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in row)}</w:tr>" for row in rows)
    body = f"""{paragraph("Stores")}<w:tbl>{table}</w:tbl>
        <w:sdt><w:sdtContent>{paragraph("Signed")}</w:sdtContent></w:sdt>
        <w:p><w:pPr><w:tabs><w:tab/></w:tabs><w:rPr><w:vanish/></w:rPr></w:pPr>
          <w:r><w:t>We </w:t></w:r><w:del><w:r><w:delText>had</w:delText><w:br/></w:r></w:del>
          <w:ins><w:r><w:t>have</w:t></w:r></w:ins><w:r><w:rPr><w:vanish/></w:rPr><w:t>secret</w:t></w:r>
          <w:r><w:instrText>PAGE</w:instrText><w:tab/><w:t>so</w:t><w:noBreakHyphen/><w:t>so</w:t><w:br/></w:r>
          <w:hyperlink><w:r><w:t>tea</w:t><w:footnoteReference/><w:commentReference/><w:pic/></w:r></w:hyperlink></w:p>
        <w:Choice>{paragraph("Boxed")}</w:Choice><w:Fallback>{paragraph("Boxed")}</w:Fallback>"""
    paragraphs, warnings = read("a.docx", docx(body, header1=paragraph("Draft")))
    assert paragraphs == ["Stores", "Tea | | 2\nRum | dark | 5", "Signed", "We have\tso-so\ntea", "Boxed"]
    kinds = ["Comments", "Footnotes", "Headers", "Hidden", "Pictures", "Tracked"]
    assert [warning.split()[0] for warning in warnings.splitlines()] == kinds
    assert read("a.docx", docx(paragraph("Plain"), header1="<w:p/>")) == (["Plain"], "")


PAGE = """<!doctype html><html><head><title>Site</title><style>p {}</style></head><body>
<header>The site</header><nav>Home</nav><script>document.write("<p>No</p>")</script><!-- A note. -->
<div><a href=a>News</a> | <a href=b>Shop</a> | <a href=c>Help</a></div>
<article><header><h1>Café &amp; crème</h1></header><p hidden>Not shown
<p>Très <a href=d>bon</a>, <a href=e>chaud</a> et <a href=f>sucré</a>,
   à côté de la gare.<br>Voilà<p>Next<pre>if a:\n    b</pre>
<table><tr><th>Size<th>Price<tr><td><p>Small</p><td>2</table></article><footer>Imprint</footer>"""


@pytest.mark.parametrize(
    "content",
    [
        PAGE,
        PAGE.replace("\n", "\r\n").encode("utf-16"),
        PAGE.replace("<head>", "<head><meta charset=windows-1252>").encode("cp1252"),
        PAGE.replace("<head>", "<head><meta charset=windows-1252>").encode("utf-8"),
    ],
    ids=["utf-8", "utf-16", "declared", "declared wrongly"],
)
def test_a_web_page_gives_its_own_text(content, read):
    paragraphs, warnings = read("a.html", content)
    assert paragraphs == [
        "Café & crème",
        "Très bon, chaud et sucré, à côté de la gare.\nVoilà",
        "Next",
        "if a:\n    b",
        "Size | Price\nSmall | 2",
    ]
    assert "Navigation" in warnings


def test_a_page_of_tags_that_are_never_closed_is_read_to_its_end(read):
    assert read("a.htm", "<div><font>Deep" * 3000)[0] == ["Deep"] * 3000


def test_markup_is_learned_as_it_is_on_request(read):
    assert read("a.html", PAGE, read_as="text")[0] == [PAGE]


LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]"
REFUSED = {
    "scan.pdf": (pdf([PICTURE] * 2), "is a scan.*OCR"),
    "stamped.pdf": (pdf([PICTURE + printed(["Scanned by a phone"], 40)] * 3), "is a scan"),
    "locked.pdf": (pdf([printed(["Sand."])], LOCK), "is encrypted"),
    "cut.pdf": (pdf([printed(["Sand."])])[:150], "is damaged"),
    "empty.pdf": (b"", "is damaged"),
    "packed.pdf": (pdf([b" " * 300_000]), "in one piece, and the limit"),
    "packed in parts.pdf": (pdf([b" " * 150_000] * 8), "and the limit is"),
    "long.pdf": (pdf([printed([f"{n} {'sand ' * 12}"] * 50) for n in range(9)]), "more text than the limit"),
    "old.docx": (b"\xd0\xcf\x11\xe0" + bytes(99), "has a password, or is an old .doc"),
    "cut.docx": (docx("<w:p>"), "is damaged"),
    "workbook.docx": (xlsx([["a"]]), "not a Word document"),
    "pictures.docx": (docx("<w:p><w:pic/></w:p>"), "has no text"),
    "packed.docx": (docx("", styles=" " * 2_000_000), "unpacked, holds 2 MB, and the limit is"),
    "long.docx": (docx(paragraph("sand " * 5000)), "more text than the limit"),
    "script.html": ("<script>write()</script>", "no text of its own"),
    "empty.html": ("", "no text of its own"),
    "binary.html": (bytes(range(256)) * 8, "does not hold text"),
    "large.html": (" " * 300_000, "in one piece, and the limit"),
    "packed.epub": (epub(["<p/>" * 80_000]), "chapter 0.xhtml, unpacked, .* in one piece"),
    "long.epub": (epub(["sand " * 5000]), "chapter 0.xhtml has more text than the limit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_document_that_cannot_be_read_says_why(name, read, monkeypatch):
    for limit, value in {"FILE_BYTES": 10**6, "PART_BYTES": 200_000, "ROW_CHARACTERS": 20_000}.items():
        monkeypatch.setattr(limits, limit, value)
    with pytest.raises(api.InputError, match=REFUSED[name][1]):
        read(name, REFUSED[name][0])
