"""Builds small PDFs, Word documents, books and workbooks, for the tests and the benchmark."""

import io
import re
import zipfile
import zlib

import openpyxl

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
CONTAINER = "urn:oasis:names:tc:opendocument:xmlns:container"
PACKAGE = "xmlns='http://www.idpf.org/2007/opf' xmlns:dc='http://purl.org/dc/elements/1.1/'"
PICTURE = b"q 400 0 0 600 72 72 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI Q\n"


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def printed(lines, top=700, left=72, size=10, step=12):
    """Return the drawing of lines from `top` downwards. An empty line is a gap, and leading spaces are an indent."""
    drawing = b""
    for number, line in enumerate(lines):
        x, text = left + 0.6 * size * (len(line) - len(line.lstrip())), line.strip().encode("cp1252").hex()
        drawing += f"BT /F {size} Tf {x} {top - step * number} Td <{text}> Tj ET\n".encode()
    return drawing


def pdf(pages, trailer=""):
    """Return a PDF in Courier, with one page for each drawing."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]/MediaBox[0 0 612 792]>>".encode(),
        b"<</Type/Font/Subtype/Type1/BaseFont/Courier/Encoding/WinAnsiEncoding>>",
    ]
    for packed in map(zlib.compress, pages):
        objects.append(
            b"<</Type/Page/Parent 2 0 R/Resources<</Font<</F 3 0 R>>>>/Contents %d 0 R>>" % (len(objects) + 2)
        )
        objects.append(b"<</Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (len(packed), packed))
    content, places = bytearray(b"%PDF-1.4\n"), []
    for number, body in enumerate(objects, 1):
        places.append(f"{len(content):010} 00000 n \n")
        content += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{''.join(places)}"
    ending = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(content)}\n%%EOF"
    return bytes(content) + (table + ending).encode()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def docx(body, **parts):
    link = "<Relationship Type='http://example.org/officeDocument' Target='/word/document2.xml'/>"
    return zipped(
        {
            "_rels/.rels": f"<Relationships>{link}</Relationships>",
            "word/document2.xml": f"<w:document xmlns:w='{WORD}'><w:body>{body}</w:body></w:document>",
            **{f"word/{name}.xml": text for name, text in parts.items()},
        }
    )


def epub(chapters):
    numbers = range(len(chapters))
    items = "".join(f"<item id='c{n}' href='{n}.xhtml' media-type='application/xhtml+xml'/>" for n in numbers)
    root = "<rootfile full-path='c.opf' media-type='application/oebps-package+xml'/>"
    about = "<metadata><dc:title>T</dc:title><dc:identifier>1</dc:identifier><dc:language>en</dc:language></metadata>"
    spine = "".join(f"<itemref idref='c{n}'/>" for n in numbers)
    contents = f"<manifest>{items}</manifest><spine>{spine}</spine>"
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": f"<container xmlns='{CONTAINER}'><rootfiles>{root}</rootfiles></container>",
            "c.opf": f"<package {PACKAGE} version='3.0'>{about}{contents}</package>",
            **{f"{n}.xhtml": f"<html><head><title/></head><body>{chapters[n]}</body></html>" for n in numbers},
        }
    )


def xlsx(rows, stated_size=None, more_rows=""):
    """Return a workbook whose sheet states that size, or none, and ends with the XML of `more_rows`."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    xml = re.sub("<dimension [^>]*>", "", members["xl/worksheets/sheet1.xml"])
    xml = xml.replace("<sheetViews>", f'<dimension ref="{stated_size}"/><sheetViews>') if stated_size else xml
    return zipped(members | {"xl/worksheets/sheet1.xml": xml.replace("</sheetData>", f"{more_rows}</sheetData>")})
