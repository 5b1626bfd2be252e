"""Reading any bytes as lines in which nothing is hidden."""

import codecs
import re
import unicodedata
from typing import NamedTuple

# How `reveal` writes a character, or a byte that is not UTF-8.
SPELLED = re.compile(r"<U\+[0-9A-F]{4,6}>|<0x[0-9A-F]{2}>")

_UNSEEN_CATEGORIES = frozenset({"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp", "Zs"})
# Unicode files these under letters, marks and symbols, but they are drawn as nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
UNUSUAL = re.compile(r"[^\t\n -~\w]|[\u115f\u1160\u3164\uffa0]")  # All that may be unseen.
_MAX_ACCENTS = 4  # On one letter. A taller pile can cover the lines above and below.

_STRETCH = re.compile(rb"[\t -~]{12,}")
_UNREADABLE = re.compile("[\x00-\x08\x0e-\x1a\udc80-\udcff]")


class Reading(NamedTuple):
    text: str  # Not yet revealed. A byte that is not UTF-8 is a lone surrogate.
    binary: bool = False
    note: str | None = None


def read(data: bytes) -> Reading:
    text, notes = data.decode("utf-8-sig", "surrogateescape"), []
    if (wide := _utf16(data)) is not None:
        text = wide
        notes.append("UTF-16")
    # One NUL in a comment must not turn a script into a binary, which nobody would read.
    elif len(_UNREADABLE.findall(text)) > max(2, len(text) // 10):
        return Reading(b"\n".join(_STRETCH.findall(data)).decode(), binary=True)
    elif data.startswith(codecs.BOM_UTF8):
        notes.append("byte-order mark")
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        text = text.replace("\r\n", "\n")
        notes.append("CRLF line ends")
    return Reading(text, note=", ".join(notes) or None)


def lines_of(text: str) -> list[str]:
    """Cut at newlines alone. Any other line break stays in its line, spelled out."""
    return reveal(text).removesuffix("\n").split("\n") if text else []


def reveal(text: str) -> str:
    """Spell out each character that draws nothing, moves other text or drives a terminal."""

    def spell(match: re.Match[str]) -> str:
        code = ord(match[0])
        if not is_unseen(text, match.start()):
            return match[0]
        return f"<0x{code - 0xDC00:02X}>" if 0xDC80 <= code <= 0xDCFF else f"<U+{code:04X}>"

    return UNUSUAL.sub(spell, text)


def reveal_line(text: str) -> str:
    """The same, for what must stay on one line, such as a file's name."""
    return reveal(text).replace("\n", "<U+000A>").replace("\t", "<U+0009>")


def is_unseen(text: str, at: int) -> bool:
    char = text[at]
    if char == "\ufe0f":  # After a symbol, it only asks for that symbol in colour.
        return not (at and unicodedata.category(text[at - 1]) in ("So", "Sm"))
    if unicodedata.category(char) in _UNSEEN_CATEGORIES or _BLANK.match(char):
        return True
    pile = text[max(0, at - _MAX_ACCENTS) : at + 1]
    return len(pile) > _MAX_ACCENTS and all(unicodedata.category(c) in ("Mn", "Me") for c in pile)


def _utf16(data: bytes) -> str | None:
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    try:
        text = data.decode("utf-16")
    except UnicodeDecodeError:
        return None
    # A shell ignores the mark. Code that it would run must not be shown as pairs of bytes.
    return None if re.search("[\u2100-\u7fff]", text) else text
