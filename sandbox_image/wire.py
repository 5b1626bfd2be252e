"""The wire format: a message number, a length, the length of each field, then the fields."""

import socket
import struct
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from midwatch.sandbox_image.protocol import CHUNK, Data, Message

M = TypeVar("M", bound=Message)

_HEAD = struct.Struct("!BI")


class ProtocolError(Exception):
    """The other side closed the connection, or sent what the protocol does not allow."""


_Codec = tuple[Callable[[Any], bytes], Callable[[bytes], Any]]


def _list_of(codec: _Codec) -> _Codec:
    """Lists hold paths, arguments and numbers, and none of those can contain a NUL."""
    write, read = codec

    def write_all(items: list[Any]) -> bytes:
        joined = b"".join(write(item) + b"\0" for item in items)
        if joined.count(0) != len(items):
            raise ValueError("a NUL in a list")
        return joined

    return write_all, lambda data: [read(item) for item in data.split(b"\0")[:-1]]


_INT: _Codec = (lambda number: b"%d" % number, int)
_BYTES: _Codec = (bytes, bytes)
_TEXT: _Codec = (lambda text: text.encode(errors="replace"), bytes.decode)
_CODECS: dict[object, _Codec] = {
    int: _INT,
    bool: (_INT[0], lambda data: data == b"1"),
    bytes: _BYTES,
    str: _TEXT,
    list[int]: _list_of(_INT),
    list[bytes]: _list_of(_BYTES),
    list[str]: _list_of(_TEXT),
}
_KINDS = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_FIELDS = [[_CODECS[field] for field in kind.__annotations__.values()] for kind in _KINDS]
_LENGTHS = [struct.Struct(f"!{len(fields)}I") for fields in _FIELDS]
# Most bytes travel as `Data`, so it has a fast path with fewer copies.
_DATA, _DATA_HEAD = _NUMBERS[Data], struct.Struct("!BII")
_DATA_EXTRA = _DATA_HEAD.size - _HEAD.size


def encode(message: Message) -> bytes:
    number = _NUMBERS[type(message)]
    fields = [write(value) for (write, _), value in zip(_FIELDS[number], message, strict=True)]
    lengths = _LENGTHS[number].pack(*map(len, fields))
    return b"".join([_HEAD.pack(number, len(lengths) + sum(map(len, fields))), lengths, *fields])


def _decode(number: int, body: bytes) -> Message:
    try:
        lengths, at = _LENGTHS[number].unpack_from(body), _LENGTHS[number].size
        if at + sum(lengths) != len(body):
            raise ValueError
        values = []
        for (_, read), length in zip(_FIELDS[number], lengths, strict=True):
            values.append(read(body[at : at + length]))
            at += length
    except (IndexError, ValueError, struct.error):
        raise ProtocolError("sent a malformed message") from None
    message: Message = _KINDS[number](*values)
    return message


class Channel:
    """One connection. If its socket has a timeout, `on_timeout` is called each time it expires."""

    def __init__(
        self, connection: socket.socket, limit: int, on_timeout: Callable[[], None] = lambda: None
    ) -> None:
        self._socket = connection
        self._max_size = limit
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self.on_timeout = on_timeout
        self.timeouts = 0  # How many timeouts in a row.

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def queue(self, message: Message) -> None:
        """Buffer a message. One system call costs more than encoding many small messages."""
        if type(message) is Data:
            size = len(message.data)
            self._outgoing += _DATA_HEAD.pack(_DATA, _DATA_EXTRA + size, size)
            self._outgoing += message.data
        else:
            self._outgoing += encode(message)
        if len(self._outgoing) >= CHUNK:
            self.flush()

    def send(self, message: Message) -> None:
        self.queue(message)
        self.flush()

    def flush(self) -> None:
        while self._outgoing:
            try:
                del self._outgoing[: self._socket.send(self._outgoing)]
                self.timeouts = 0
            except TimeoutError:
                self._timed_out()
            except OSError:
                raise ProtocolError("closed the connection") from None

    def receive(self) -> Message:
        while (message := self.poll()) is None:
            pass
        return message

    def expect(self, kind: type[M]) -> M:
        message = self.receive()
        if not isinstance(message, kind):
            raise ProtocolError(f"sent {type(message).__name__} in place of {kind.__name__}")
        return message

    def poll(self) -> Message | None:
        """The next message, or None if one read from the socket does not complete it."""
        if (message := self._buffered()) is not None:
            return message
        try:
            data = self._socket.recv(CHUNK)
        except TimeoutError:
            self._timed_out()
            return None
        except OSError:
            data = b""
        if not data:
            raise ProtocolError("closed the connection")
        self.timeouts = 0
        self._incoming += data
        return self._buffered()

    def _buffered(self) -> Message | None:
        if len(self._incoming) < _HEAD.size:
            return None
        number, length = _HEAD.unpack_from(self._incoming)
        if length > self._max_size:
            raise ProtocolError("sent an oversized message")
        end = _HEAD.size + length
        if len(self._incoming) < end:
            return None
        # A `Data` whose two lengths disagree takes the slow path, which rejects it.
        is_data = (
            number == _DATA
            and length >= _DATA_EXTRA
            and _DATA_HEAD.unpack_from(self._incoming)[2] == length - _DATA_EXTRA
        )
        body = memoryview(self._incoming)[(_DATA_HEAD if is_data else _HEAD).size : end].tobytes()
        del self._incoming[:end]
        return Data(body) if is_data else _decode(number, body)

    def _timed_out(self) -> None:
        self.timeouts += 1
        self.on_timeout()
