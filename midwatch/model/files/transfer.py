"""Many files in one HTTP body: MessagePack messages, each after its length in four bytes.

A body is a Header, then Items, then an End or a Failure. A file's Item is followed by its Data.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from midwatch.model import errors
from midwatch.model.errors import Invalid, MidwatchError
from midwatch.model.files.entry import Entry
from midwatch.model.units import KiB, MiB

MEDIA_TYPE = "application/vnd.midwatch.files"
FORMAT = 1
BLOCK = 1 * MiB

_PREFIX_SIZE = 4
_MAX_FRAME = BLOCK + 64 * KiB


class Header(msgspec.Struct, tag=0, array_like=True):
    format: int = FORMAT
    version: int | None = None


class Item(msgspec.Struct, tag=1, array_like=True):
    after: Entry | None
    before: Entry | None = None  # In a push: what the sender last knew to be there.


class Data(msgspec.Struct, tag=2, array_like=True):
    data: bytes


class End(msgspec.Struct, tag=3, array_like=True):
    pass


class Failure(msgspec.Struct, tag=4, array_like=True):
    code: str
    message: str


Message = Header | Item | Data | End | Failure
Items = Iterable[tuple[Item, Iterable[bytes]]]

_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Message).decode


def encode(items: Items, version: int | None = None) -> Iterator[memoryview]:
    """Encode a body in pieces of about BLOCK bytes. An error becomes its last message."""
    piece = bytearray()
    for message in _messages(items, version):
        start = len(piece) + _PREFIX_SIZE
        _encode_into(message, piece, start)
        piece[start - _PREFIX_SIZE : start] = (len(piece) - start).to_bytes(_PREFIX_SIZE)
        if len(piece) >= BLOCK:
            yield memoryview(piece)
            piece = bytearray()
    yield memoryview(piece)


def _messages(items: Items, version: int | None) -> Iterator[Message]:
    yield Header(version=version)
    try:
        for item, content in items:
            yield item
            yield from map(Data, content)
    except MidwatchError as error:
        yield Failure(error.code, str(error))
    else:
        yield End()


class Decoder:
    """Yields each item with its content, which must be read before the next item."""

    def __init__(self, body: Iterable[bytes]) -> None:
        self._messages = _frames(body)
        self._current = self._next()
        if not isinstance(self._current, Header) or self._current.format != FORMAT:
            raise _malformed()
        self.version = self._current.version
        self._current = self._next()

    def __iter__(self) -> Iterator[tuple[Item, Iterator[bytes]]]:
        while isinstance(item := self._current, Item):
            self._current = self._next()
            yield item, self._content()
            for _ in self._content():
                pass
        if not isinstance(self._current, End):
            raise _malformed()

    def _content(self) -> Iterator[bytes]:
        while isinstance(message := self._current, Data):
            self._current = self._next()
            yield message.data

    def _next(self) -> Message:
        message = next(self._messages, None)
        if message is None:
            raise Invalid("The transfer of files was cut off before its end; try again.")
        if isinstance(message, Failure):
            kinds = (kind for kind in vars(errors).values() if isinstance(kind, type))
            kind = next((k for k in kinds if getattr(k, "code", "") == message.code), MidwatchError)
            raise kind(message.message)
        return message


def _frames(body: Iterable[bytes]) -> Iterator[Message]:
    # Reuse one buffer: allocating one of this size per frame causes page faults.
    stream, buffer = io.BufferedReader(_Stream(body)), memoryview(bytearray(_MAX_FRAME))
    while len(prefix := stream.read(_PREFIX_SIZE)) == _PREFIX_SIZE:
        if (length := int.from_bytes(prefix)) > _MAX_FRAME:
            raise _malformed()
        if stream.readinto(frame := buffer[:length]) < length:
            return
        try:
            message = _decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise _malformed() from None
        yield message


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _malformed() -> Invalid:
    return Invalid(
        f"This is not a transfer of files in format {FORMAT}; use the same release of Midwatch "
        "for the client and the server."
    )
