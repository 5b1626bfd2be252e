"""Results as their authors meant them."""

import pytest

from midwatch.console.reading import reading
from tests.console.client import Page

PNG = b"\x89PNG\r\n\x1a\n"


def shown(path, content, size=None, rows=100):
    content = content.encode() if isinstance(content, str) else content
    found = reading(path, content, size or len(content), rows, lambda p, i: f"/{'ip'[not i]}/{p}")
    return found and Page(found.html)


def cells(page):
    return page.text, len(page.values("th", "dir")), len(page.values("td", "dir"))


def test_markdown_has_no_raw_html_no_remote_picture_and_no_script_link():
    page = shown(
        "out/report.md",
        "---\ntitle: T\n---\n# Sales\n<script>alert(1)</script> <img src=x onerror=y>\n\n"
        "![chart](a%20b.png) ![up](/workspace/c.png) ![out](../../etc/x.png) ![far](//e.test/p)\n"
        "![pixel](https://e.test/p.png) ![inline](data:image/png;base64,AAAA)\n"
        "[x](javascript:alert(1)) [y](ftp://e.test) [data](../t.csv#top) [z](/sign-out)\n\n"
        "| a | b |\n|--|--:|\n| 1 | 2 |\n",
    )
    assert "<script>alert(1)</script> <img src=x onerror=y>" in page.text
    assert page.values("img", "src") == ["/i/out/a b.png", "/i/c.png"]
    assert page.links == ["https://e.test/p.png", "/p/t.csv"]
    assert {"h3", "table", "pre"} <= {tag for tag, _ in page.elements}
    assert (page.values("td", "style"), page.values("td", "class")) == ([], ["right"])


def test_one_long_reference_cannot_make_a_huge_page():
    page = shown(
        "a.md", f"[a]: https://e.test/{'x' * 50_000} '{'t' * 9999}'\n\n" + "[a] ![a] " * 500
    )
    assert page.size < 20_000


@pytest.mark.parametrize(
    "content",
    [
        'név,ár\n"a\nb",3\n',
        '\ufeffnév;ár\r\n"a\r\nb";3\r\n\r\n',
        'sep=;\nnév;ár\n"a\nb";3',
        'név\tár\r\n"a\nb"\t3\r\n'.encode("utf-16"),
        'név,ár\r"a\rb",3\r'.encode("cp1252"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert cells(shown("t.csv", content)) == ("névára\nb3", 2, 2)


def test_a_table_with_decimal_commas_ragged_rows_or_markup():
    assert cells(shown("t.csv", "a;b\n1,5;2,5\n<b>\n")) == ("ab1,52,5<b>", 2, 4)
    assert cells(shown("t.csv", "a,b\n1,é\n2,é".encode()[:-1], size=99)) == ("ab1é", 2, 2)
    assert cells(shown("t.csv", "Title\na;b\n1,5;2\n")) == ("Titleab1,52", 2, 4)
    assert reading("t.csv", b"a\n1\n2\n", 6, 1, str).cut
    assert shown("t.csv", 'a,"' + "x" * 200_000).elements[0][0] == "pre"


@pytest.mark.parametrize("path", ["a.md", "a.txt", "a.csv"])
def test_languages_keep_their_marks_and_only_overrides_are_spelled_out(path):
    text = "שלום\u200f 1\u202f234\u00a0€ می\u200cروم 👩\u200d💻"
    assert shown(path, f"{text}\u202e!").text.strip() == f"{text}<U+202E>!"


def test_only_content_makes_a_picture_and_other_files_are_source():
    assert shown("chart", PNG).values("img", "src") == ["/i/chart"]
    assert [shown(p, c) for p, c in (("a.png", "<svg/>"), ("a.py", "x"), ("a.md", "\0"))] == [
        None
    ] * 3


def test_a_markdown_table_has_no_more_cells_than_its_text_could_hold():
    def table(columns, row):
        return "|a" * columns + "|\n" + "|-" * columns + "|\n" + row * 200 + "\n"

    padded = shown("a.md", table(250, "x\n") * 2)
    assert (padded.size < 10_000, "|a|a|" in padded.text) == (True, True)
    for row in ("|1" * 6 + "|\n", "x\n"):
        assert "table" in {tag for tag, _ in shown("a.md", table(6, row)).elements}


def test_an_entity_cannot_reverse_markdown_text():
    assert shown("a.md", "a&#x202e;b").text.strip() == "a<U+202E>b"
