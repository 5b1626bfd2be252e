"""Takes real values out of bytes, however they are spelled and wherever the bytes are cut."""

import html
import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable
from urllib.parse import quote, quote_plus

# A shorter value occurs in innocent replies, which replacing it would corrupt.
SHORTEST = 6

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
    str,  # Last, so that it wins where several spell the real value alike.
)


def spellings(real: str, fake: str) -> dict[bytes, bytes]:
    """The ways in which a server may echo a value, each with the placeholder spelled alike."""
    if len(real) < SHORTEST:
        return {}
    pairs = {escape(real).encode(): escape(fake).encode() for escape in _ESCAPES}
    for encode in (b64encode, urlsafe_b64encode):
        # Base64 spells a value in three ways, by where it starts. At both ends, a few of its bits
        # share a letter with whatever stands next to it.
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
        """What can go to the job now, and the end that may yet turn out to start a value.

        Nothing else is held back, so an event of a stream is not kept waiting for the next.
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
