"""Source code and diffs as rows of HTML."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from markupsafe import Markup, escape
from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name

from midwatch.model.text.hidden_chars import ESCAPED

# Lexers run regular expressions over untrusted text, so languages, lines and time are limited.
_LANGUAGES = {
    **dict.fromkeys(("py", "python"), "python"),
    **dict.fromkeys(("sh", "bash", "command"), "bash"),
    **dict.fromkeys(("js", "mjs", "cjs", "node"), "javascript"),
    **dict.fromkeys(("yml", "yaml", "settings"), "yaml"),
    **{
        name: name for name in ("ts", "json", "toml", "md", "sql", "html", "css", "go", "rb", "xml")
    },
}
_MAX_CHARS, _MAX_LINE_CHARS, _TIMEOUT_SECONDS = 100_000, 1000, 2.0
_CLASSES = {
    token.Comment: "c",
    token.Keyword: "k",
    token.Operator.Word: "k",
    token.String: "s",
    token.Number: "m",
    token.Name.Function: "f",
    token.Name.Class: "f",
    token.Name.Builtin: "f",
    token.Name.Tag: "f",
    token.Name.Variable: "m",
    token.Generic.Heading: "k",
    token.Generic.Subheading: "k",
}
_INTERPRETER = re.compile(r"#!.*?\b(python|bash|sh|node)")
_HUNK = re.compile(r"@@ -(\d+)\S* \+(\d+)")


class DiffRow(NamedTuple):
    kind: str  # added, removed, same or gap
    number: int | None
    html: Markup


class Highlighter:
    """For one page, whose files share the deadline. After it, they are shown without colour."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS

    def lines(self, name: str, lines: Sequence[str]) -> list[Markup]:
        text, lexer = "\n".join(lines) + "\n", _lexer(name, lines)
        tokens = self._tokens(lexer, text) if lexer else []
        # Drop the colours if the lexer changed the text, or could split a <U+XXXX> marker.
        if "".join(value for _, value in tokens) != text:
            return [_marked(line) for line in lines]
        rows: list[list[Markup]] = [[]]
        for style, value in tokens:
            for index, part in enumerate(value.split("\n")):
                if index:
                    rows.append([])
                rows[-1].append(_styled(style, part))
        return [
            _marked(line) if ESCAPED.search(line) else Markup("").join(row)
            for line, row in zip(lines, rows, strict=False)
        ]

    def _tokens(self, lexer: Lexer, text: str) -> list[tuple[str, str]]:
        tokens = []
        for kind, value in lexer.get_tokens(text):
            if time.monotonic() > self._deadline:
                return []
            styles = (s for each, s in _CLASSES.items() if token.is_token_subtype(kind, each))
            tokens.append((next(styles, ""), value))
        return tokens


def diff_rows(hunks: Iterable[str]) -> Iterator[DiffRow]:
    """From the lines of a unified diff, after its two header lines."""
    old = new = 0
    for index, line in enumerate(hunks):
        if head := _HUNK.match(line):
            old, new = int(head[1]), int(head[2])
            if index:
                yield DiffRow("gap", None, Markup("⋯"))
        elif line.startswith("\\"):
            yield DiffRow("gap", None, escape(line[2:]))
        else:
            kind = {"+": "added", "-": "removed"}.get(line[:1], "same")
            yield DiffRow(kind, old if kind == "removed" else new, _marked(line[1:]))
            old, new = old + (kind != "added"), new + (kind != "removed")


def _lexer(name: str, lines: Sequence[str]) -> Lexer | None:
    if not lines or sum(map(len, lines)) > _MAX_CHARS or max(map(len, lines)) > _MAX_LINE_CHARS:
        return None
    interpreter = _INTERPRETER.match(lines[0])
    hint = interpreter[1] if interpreter else PurePosixPath(name).suffix[1:].lower() or name
    language = _LANGUAGES.get(hint)
    return get_lexer_by_name(language, stripnl=False, handlecodeblocks=False) if language else None


def _styled(style: str, text: str) -> Markup:
    return Markup('<span class="%s">%s</span>') % (style, text) if style and text else escape(text)


def _marked(line: str) -> Markup:
    parts = enumerate(re.split(f"({ESCAPED.pattern})", line))
    return Markup("").join(Markup("<mark>%s</mark>") % p if n % 2 else p for n, p in parts)
