"""Decoding text files, and escaping untrusted text for display."""

import unicodedata

import webencodings

from midwatch.model.errors import Invalid

_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp"})


class NotUtf8(Invalid):
    REMEDY = "this is not UTF-8; save the file as UTF-8."

    def __init__(self, name: str, line: int) -> None:
        self.line = line
        super().__init__(f"{name}, line {line}: {self.REMEDY}")


def decode_file(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 with a byte-order mark, and normalize the line endings."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        # A legacy code page cannot be told from its bytes, and a guess would alter commands.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NotUtf8(name, line) from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def visible(text: str, keep: str = "") -> str:
    """Escape every control or invisible character, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if char not in keep and unicodedata.category(char) in _INVISIBLE_CATEGORIES
        else char
        for char in text
    )
