"""Text that someone else wrote: reading it as it was saved, and showing it harmlessly."""

import codecs
import unicodedata

from midwatch.model.errors import Invalid

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark is a prefix of this one.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNSEEN_CATEGORIES = frozenset({"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp"})


def decode_file(data: bytes, name: str) -> str:
    """A text file as any editor may have saved it, with plain newlines and no byte-order mark."""
    encoding = next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # A legacy code page cannot be told from its bytes, and a guess would alter commands.
        line = data.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{name}, line {line}: this is not UTF-8; save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def visible(text: str, keep: str = "") -> str:
    """Spell out every character that could drive a terminal or go unseen, but those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if char not in keep and unicodedata.category(char) in _UNSEEN_CATEGORIES
        else char
        for char in text
    )
