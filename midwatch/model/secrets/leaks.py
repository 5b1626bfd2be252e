"""Detects secrets in what a job sends, in the encodings that occur by accident."""

import binascii
import re
import string
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice

import re2

from midwatch.model.secrets.key_patterns import find_keys
from midwatch.model.units import KiB, MiB

GZIP = b"\x1f\x8b\x08"
# A long value is matched by its suffix, which fits in _OVERLAP in any encoding.
_SUFFIX_LENGTH = 200
_OVERLAP = 4 * KiB
_MAX_VALUES = 2000

_CODE_POINTS = re.compile(rb"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
_ESCAPES = {b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t", b'\\"': b'"', b"\\'": b"'", b"\\/": b"/"}
# A signed link names its key's id, and the job that follows the link leaks nothing.
_SIGNED_LINK = re.compile(rb"AKIA(?:(?<=KeyId=AKIA)|(?=[A-Z0-9]{16}(?:/|%2[Ff])[0-9]{8}))")

_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_URL_SAFE = dict(zip(b"-_", b"+/", strict=True))
# Other bytes become `A` (six zero bits), so one call decodes every sequence, with zeros between.
_AS_BASE64 = bytes(b if b in _ALPHABET else _URL_SAFE.get(b, ord("A")) for b in range(256))
_IS_BASE64 = bytes(b in _ALPHABET or b in _URL_SAFE for b in range(256))
_RUN = b"\x01" * 11  # Eight bytes, encoded.

# Limits on decompression, so that a compression bomb cannot keep the host busy.
BASE_UNPACK_BYTES, MAX_RATIO = 16 * MiB, 200
_STEP = 256 * KiB
_MAX_DEPTH = 2
_MAX_ARCHIVES = 64  # In one piece.


class Detector:
    """Finds well-known key patterns, and the values given to `set_values`."""

    def __init__(self) -> None:
        self.set_values({})

    def set_values(self, values: Mapping[bytes, str]) -> None:
        """`values` maps each known secret to a description that is safe to show."""
        self._names = {v[-_SUFFIX_LENGTH:]: name for v, name in islice(values.items(), _MAX_VALUES)}
        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        options.max_mem = 32 * MiB
        either = b"|".join(map(re2.escape, self._names))
        self._known = re2.compile(either, options) if either else None

    def find(self, text: bytes) -> str | None:
        """Describe the first secret that occurs literally in this text."""
        if self._known and (match := self._known.search(text)):
            return self._names[match[0]]
        for shape, _ in find_keys(_SIGNED_LINK.sub(b"", text) if b"AKIA" in text else text):
            return f"a string shaped like {shape}"
        return None

    def is_sensitive(self, text: str) -> bool:
        """Whether this must not be recorded. Ignores case, as host names are lower-cased."""
        lower = text.lower().encode()
        if any(value.lower() in lower for value in self._names):
            return True
        found, packed = self.quick_scan(text.encode())
        return bool(found or packed)

    def quick_scan(self, data: bytes) -> tuple[str | None, bytes]:
        """Scan without decompressing. Return the finding, and any data that contains gzip."""
        texts = spellings(data)
        decoded = _from_base64(texts[-1])
        packed = decoded if GZIP in decoded else data if GZIP in data else b""
        return self.find(b"\0".join([*texts, decoded])), packed


class Scan:
    """Looks through one stream, piece by piece, and through the gzip data within it."""

    def __init__(self, detector: Detector, depth: int = 0) -> None:
        self._detector = detector
        self._depth = depth
        self._tail = b""
        self._inflater: zlib._Decompress | None = None
        self._nested: Scan | None = None
        self._allowance = BASE_UNPACK_BYTES

    def feed(self, piece: bytes) -> str | None:
        before, window = self._tail, self._tail + piece
        self._tail = window[-_OVERLAP:]
        found, packed = self._detector.quick_scan(window)
        if found or self._depth == _MAX_DEPTH:
            return found
        self._allowance += len(piece) * (MAX_RATIO if self._depth == 0 else 2)
        if packed and packed is not window and (found := self._unpack_once(packed)):
            return found
        # The gzip magic number may span two pieces.
        return self._unpack(piece if self._inflater else before[1 - len(GZIP) :] + piece)

    def _unpack_once(self, data: bytes) -> str | None:
        scan = Scan(self._detector, self._depth)
        scan._allowance = self._allowance
        found = scan._unpack(data)
        self._allowance = scan._allowance
        return found

    def _unpack(self, data: bytes) -> str | None:
        for _ in range(_MAX_ARCHIVES):
            if self._inflater is None:
                if (start := data.find(GZIP)) < 0:
                    break
                data = data[start:]
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
            self._nested = self._nested or Scan(self._detector, self._depth + 1)
            try:
                for plain in self._inflate(self._inflater, data):
                    if found := self._nested.feed(plain):
                        return found
                if not self._inflater.eof:
                    break
                data = self._inflater.unused_data
            except zlib.error:
                data = data[1:]
            self._inflater = None
        return None

    def _inflate(self, inflater: "zlib._Decompress", data: bytes) -> Iterator[bytes]:
        while self._allowance > 0 and not inflater.eof:
            if not (plain := inflater.decompress(data, _STEP)):
                return
            self._allowance -= len(plain)
            data = inflater.unconsumed_tail
            yield plain


def spellings(data: bytes) -> list[bytes]:
    """The data as it is, then with its JSON escapes and its URL encoding undone, plainest last."""
    texts = [data]
    if b"\\" in data:
        texts.append(_unescaped(data))
        if b"\\\\" in data:  # A tool call's arguments are JSON within JSON.
            texts.append(_unescaped(texts[-1]))
    last = texts[-1]
    if b"+" in last:
        texts.insert(-1, _unquoted(last.replace(b"+", b" ")))
    if b"%" in last:
        texts.append(_unquoted(last))
    return texts


def _unescaped(data: bytes) -> bytes:
    data = data.replace(b"\\\\", b"\xff")  # No UTF-8 text has this byte.
    for escape, meaning in _ESCAPES.items():
        data = data.replace(escape, meaning)
    return _CODE_POINTS.sub(_characters, data).replace(b"\xff", b"\\")


def _characters(match: re.Match[bytes]) -> bytes:
    return binascii.unhexlify(match[0].replace(b"\\u", b"")).decode("utf-16-be", "replace").encode()


def _unquoted(data: bytes) -> bytes:
    """Quoted-printable is URL encoding with another sign, and its decoder is many times faster."""
    return binascii.a2b_qp(data.replace(b"=", b"=3D").replace(b"%", b"="))


def _from_base64(text: bytes) -> bytes:
    """Every run of base64, decoded from each of the four places at which it may begin."""
    kinds = text.translate(_IS_BASE64, b"\r\n")
    if (start := kinds.find(_RUN)) < 0:
        return b""
    end = kinds.rfind(_RUN) + len(_RUN)
    digits = text.translate(_AS_BASE64, b"\r\n")[start:end] + b"A" * 8
    size = (len(digits) - 4) // 4 * 4
    return b"\0".join([binascii.a2b_base64(digits[at : at + size]) for at in range(4)])
