"""Replaces real values with placeholders, in any common encoding and across piece boundaries."""

import html
import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable
from urllib.parse import quote, quote_plus

# A shorter value can occur by chance in a reply, which replacing it would corrupt.
_MIN_LENGTH = 6

_ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),  # As PHP writes JSON.
    lambda text: re.sub("[<>&]", lambda m: f"\\u{ord(m[0]):04x}", json.dumps(text)[1:-1]),  # Go.
    html.escape,
    quote,
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: quote(text, safe=":@"),
    lambda text: re.sub("%..", lambda m: m[0].lower(), quote(text, safe="")),
    str,  # Last, so that it wins when several encodings of the real value are equal.
)


def spellings(real: str, fake: str) -> dict[bytes, bytes]:
    """Map each encoding in which a server may echo a value to the placeholder's."""
    if len(real) < _MIN_LENGTH:
        return {}
    pairs = {escape(real).encode(): escape(fake).encode() for escape in _ESCAPES}
    for encode in (b64encode, urlsafe_b64encode):
        # A value has three base64 forms, depending on its offset. The characters at both ends also
        # depend on the neighbouring bytes, so they are left out.
        for offset, skipped in enumerate((0, 2, 3)):
            inner_real, inner_fake = (
                encode(data := bytes(offset) + text.encode())[skipped : len(data) * 4 // 3]
                for text in (real, fake)
            )
            pairs[inner_real] = inner_fake
    return pairs


class Scrubber:
    def __init__(self, pairs: dict[bytes, bytes]) -> None:
        self._pairs = sorted(pairs.items(), key=lambda pair: -len(pair[0]))
        self._shortest = min(map(len, pairs), default=0)
        self.keeps_length = all(len(real) == len(fake) for real, fake in self._pairs)

    def plus(self, pairs: dict[bytes, bytes]) -> "Scrubber":
        return Scrubber(dict(self._pairs) | pairs)

    def clean(self, data: bytes) -> bytes:
        if len(data) >= self._shortest:
            for real, fake in self._pairs:
                data = data.replace(real, fake)
        return data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the scrubbed data that can be sent now, and a tail that may start a value.

        Nothing else is buffered, so a streamed event is not delayed until the next one.
        """
        data = self.clean(data)
        cut = len(data)
        for real, _ in self._pairs:
            start = data.find(real[0], max(0, len(data) - len(real) + 1), cut)
            while start >= 0 and not real.startswith(data[start:]):
                start = data.find(real[0], start + 1, cut)
            if start >= 0:
                cut = start
        return data[:cut], data[cut:]
