"""Turns any bytes into lines for review, with invisible characters escaped."""

import codecs
import re
import unicodedata
from typing import NamedTuple

# How `reveal` writes a character, or a byte that is not UTF-8.
ESCAPED = re.compile(r"<U\+[0-9A-F]{4,6}>|<0x[0-9A-F]{2}>")

_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp", "Zs"})
# Unicode files these under letters, marks and symbols, but they are drawn as nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
UNUSUAL = re.compile(r"[^\t\n -~\w]|[\u115f\u1160\u3164\uffa0]")  # All that may be invisible.
_MAX_ACCENTS = 4  # On one letter. More can cover the lines above and below.

_PRINTABLE_RUN = re.compile(rb"[\t -~]{12,}")
_UNREADABLE = re.compile("[\x00-\x08\x0e-\x1a\udc80-\udcff]")


class Decoded(NamedTuple):
    text: str  # Not yet escaped. A byte that is not UTF-8 is a lone surrogate.
    binary: bool = False
    note: str | None = None


def read(data: bytes) -> Decoded:
    text, notes = data.decode("utf-8-sig", "surrogateescape"), []
    if (wide := utf16_text(data)) is not None:
        text = wide
        notes.append("UTF-16")
    # One NUL in a comment must not turn a script into a binary, which nobody would read.
    elif len(_UNREADABLE.findall(text)) > max(2, len(text) // 10):
        return Decoded(b"\n".join(_PRINTABLE_RUN.findall(data)).decode(), binary=True)
    elif data.startswith(codecs.BOM_UTF8):
        notes.append("byte-order mark")
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        text = text.replace("\r\n", "\n")
        notes.append("CRLF line ends")
    return Decoded(text, note=", ".join(notes) or None)


def lines_of(text: str) -> list[str]:
    """Split at newlines only. Any other line break stays in its line, escaped."""
    return reveal(text).removesuffix("\n").split("\n") if text else []


def reveal(text: str) -> str:
    """Escape each character that is invisible, reorders text or controls a terminal."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        if not is_invisible(text, match.start()):
            return match[0]
        return f"<0x{code - 0xDC00:02X}>" if 0xDC80 <= code <= 0xDCFF else f"<U+{code:04X}>"

    return UNUSUAL.sub(escape, text)


def reveal_line(text: str) -> str:
    """Like `reveal`, for text that must stay on one line, such as a file name."""
    return reveal(text).replace("\n", "<U+000A>").replace("\t", "<U+0009>")


def is_invisible(text: str, at: int) -> bool:
    char = text[at]
    if char == "\ufe0f":  # After a symbol, it only asks for that symbol in colour.
        return not (at and unicodedata.category(text[at - 1]) in ("So", "Sm"))
    if unicodedata.category(char) in _INVISIBLE_CATEGORIES or _BLANK.match(char):
        return True
    marks = text[max(0, at - _MAX_ACCENTS) : at + 1]
    return len(marks) > _MAX_ACCENTS and all(unicodedata.category(c) in ("Mn", "Me") for c in marks)


def utf16_text(data: bytes) -> str | None:
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    try:
        text = data.decode("utf-16")
    except UnicodeDecodeError:
        return None
    # A shell ignores the byte-order mark, so ASCII code after it must not be shown as UTF-16.
    return None if re.search("[\u2100-\u7fff]", text) else text
