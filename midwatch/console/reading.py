"""Renders a file as HTML: Markdown, a table, a picture or plain text."""

import csv
import io
import posixpath
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import webencodings
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from midwatch.console.downloads import image_type
from midwatch.model.text.hidden_chars import reveal

KINDS = {
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp"), "picture"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".text", ".rst", ".log"), "text"),
}

# Reference-style links can repeat one long address, so their number and length are limited.
_MAX_LINKS, _MAX_ADDRESS, _MAX_PICTURES = 2000, 2000, 20
_MAX_COLUMNS = 50
# Controls, bytes that are not text, and the two marks that reverse any text.
_UNSAFE_CHARS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
_FRONT_MATTER = re.compile(r"\A---\n(\w[\w-]*:.*?)\n---\n", re.DOTALL)
_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?\s?\d[\d\s.,']*[%$€£¥)]?")
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_WITHOUT_TABLES = MarkdownIt("commonmark", {"html": False}).enable("strikethrough")
_SPARE_CELLS = 2000

# The address of a workspace's file: its page, or with True, its content as a picture.
FileUrl = Callable[[str, bool], str]


class Reading(NamedTuple):
    kind: str
    html: Markup
    cut: bool


def kind_of(path: str) -> str | None:
    return KINDS.get(PurePosixPath(path).suffix.lower())


def readable(text: str) -> str:
    """Unlike `reveal`, this keeps the spaces, joiners and direction marks that languages need."""
    return _UNSAFE_CHARS.sub(lambda match: reveal(match[0]), text)


def reading(path: str, start: bytes, size: int, max_rows: int, url: FileUrl) -> Reading | None:
    """From the first bytes of a file. None if it can only be shown as source."""
    if image_type(start):
        html = Markup('<img src="%s" alt="%s">') % (url(path, True), reveal(path))
        return Reading("picture", html, False)
    kind, cut = kind_of(path), len(start) < size
    if kind in (None, "picture") or not (text := _decoded(start, cut=cut)).strip() or "\0" in text:
        return None
    text = readable(text)
    if kind == "markdown":
        return Reading(kind, _markdown(text, posixpath.dirname(path), url), cut)
    if kind == "table":
        with suppress(csv.Error):
            rows = _rows(text, max_rows + 2)
            cut = cut or len(rows) > max_rows + 1 or any(row[_MAX_COLUMNS:] for row in rows)
            return Reading(kind, _table(rows[: max_rows + 1]), cut) if rows else None
    return Reading("text", Markup("<pre>%s</pre>") % text, cut)


def _decoded(data: bytes, *, cut: bool) -> str:
    """UTF-8, or as a byte-order mark says. Else Windows-1252, as Excel and old tools write."""
    text: str
    try:
        text = webencodings.IncrementalDecoder("utf-8", "strict").decode(data, final=not cut)
    except UnicodeDecodeError:
        text = webencodings.decode(data, "utf-8")[0]
        if text.replace("\ufffd", "").isascii():
            text = webencodings.decode(data, "windows-1252")[0]
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return (text.rpartition("\n")[0] or text) if cut else text


def _markdown(text: str, folder: str, url: FileUrl) -> Markup:
    parser = _MARKDOWN if _max_cells(text) <= len(text) // 2 + _SPARE_CELLS else _WITHOUT_TABLES
    tokens = parser.parse(_FRONT_MATTER.sub("~~~~\n\\1\n~~~~\n", text))
    links = _Links(folder, url)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # The security policy allows no inline style.
            token.attrs["class"] = str(style).removeprefix("text-align:")
        if token.nesting == 1 and token.level == 0:
            token.attrs["dir"] = "auto"
        if token.tag in ("h1", "h2", "h3", "h4"):  # The page has the first two levels.
            token.tag = f"h{int(token.tag[1]) + 2}"
        if token.children:
            token.children = [new for child in token.children for new in links.checked(child)]
    return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def _max_cells(text: str) -> int:
    """The parser pads each row to the header's width, so a small file could exhaust memory."""
    total = width = 0
    for line in text.split("\n"):
        width = max(width, line.count("|")) if line.strip(" \t") else 0
        total += width
    return total


class _Links:
    """A relative address names a file of the workspace. A remote picture becomes a link."""

    def __init__(self, folder: str, url: FileUrl) -> None:
        self._folder, self._url = folder, url
        self._links = self._pictures = 0

    def checked(self, token: Token) -> list[Token]:
        token.content = readable(token.content)  # An entity can stand for any character.
        if token.type == "link_open":
            token.attrs = self._link(str(token.attrs["href"]))
        if token.type != "image":
            return [token]
        address = str(token.attrs["src"])
        self._pictures += 1
        if self._pictures <= _MAX_PICTURES and (path := self._path(address)):
            token.attrs = {"src": self._url(path, True)}
            return [token]
        return [
            Token("link_open", "a", 1, self._link(address)),
            Token("text", "", 0, content=f"[{token.content or 'picture'}]"),
            Token("link_close", "a", -1),
        ]

    def _link(self, address: str) -> dict[str, str | int | float]:
        self._links += 1
        if self._links > _MAX_LINKS or len(address) > _MAX_ADDRESS:
            return {}
        if re.match("(?i)https?://|mailto:", address):
            return {"href": address, "title": address, "rel": "noreferrer nofollow"}
        return {"href": self._url(path, False)} if (path := self._path(address)) else {}

    def _path(self, address: str) -> str | None:
        if len(address) > _MAX_ADDRESS or re.match(r"[^/]*:|//", address):
            return None
        name = unquote(urlsplit(address).path)
        path = posixpath.normpath(posixpath.join("/workspace", self._folder, name))
        return path.removeprefix("/workspace/") if name and path.startswith("/workspace/") else None


def _rows(text: str, limit: int) -> list[list[str]]:
    """With the delimiter that gives the most rows of one width."""

    def parsed(delimiter: str) -> list[list[str]]:
        return list(islice(filter(None, csv.reader(io.StringIO(text), delimiter=delimiter)), limit))

    def fit(rows: list[list[str]]) -> tuple[int, int]:
        widths = Counter(len(row) for row in rows if row[1:])
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    if named := re.match("sep=(.)\n", text):  # Excel's own hint.
        text = text[named.end() :]
    return max(map(parsed, named[1] if named and named[1] != '"' else ",;\t|"), key=fit)


def _table(rows: list[list[str]]) -> Markup:
    width = min(_MAX_COLUMNS, max(map(len, rows)))
    header, *body = ([*row, *[""] * width][:width] for row in rows)
    numeric = [
        all(len(cell) < 40 and _NUMBER.fullmatch(cell.strip() or "0") for cell in column[1:])
        for column in zip(header, *body, strict=True)
    ]

    def line(tag: str, row: list[str]) -> Markup:
        cells = (
            Markup('<{0} dir="auto"{1}>{2}</{0}>').format(tag, Markup(' class="right"') * n, cell)
            for cell, n in zip(row, numeric, strict=True)
        )
        return Markup("<tr>%s</tr>") % Markup("").join(cells)

    lines = Markup("").join(line("td", row) for row in body)
    return Markup("<table><thead>%s</thead><tbody>%s</tbody></table>") % (line("th", header), lines)
