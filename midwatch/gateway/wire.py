"""HTTP/1.1 on a connection. llhttp does the parsing, and refuses ambiguous framing."""

import asyncio
from collections import deque
from typing import NamedTuple

import httptools

from midwatch.gateway.messages import PIECE_SIZE, Headers
from midwatch.model.units import KiB

MAX_HEAD_SIZE = 64 * KiB
LAST_CHUNK = b"0\r\n\r\n"

_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
# Hop-by-hop headers are not forwarded.
_HOP_BY_HOP = _FRAMING | {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"upgrade",
    b"http2-settings",
    b"te",
    b"trailer",
}
_END = b""


class Malformed(Exception):
    pass


class Oversized(Malformed):
    pass


class Head(NamedTuple):
    method: str  # Requests only.
    status: int  # Responses only.
    text: bytes  # A request's target, or a response's phrase.
    version: str
    headers: Headers
    fields: dict[bytes, bytes]  # By lower-case name, with repeated ones joined by a comma.
    keep_alive: bool
    websocket: bool

    @property
    def length(self) -> int | None:
        stated = self.fields.get(b"content-length")
        return None if stated is None else int(stated)


class Incoming:
    """The messages that arrive on a connection: a head, then pieces of its body, and so on."""

    def __init__(self, reader: asyncio.StreamReader, *, requests: bool) -> None:
        self._reader = reader
        self._kind = httptools.HttpRequestParser if requests else httptools.HttpResponseParser
        self.received = 0
        self.in_body = False
        self.leftover = b""  # Bytes that followed a protocol upgrade.
        self.reset()

    def reset(self) -> None:
        """Expect a head next. The parser cannot know that a reply to HEAD has no body."""
        self._parser = self._kind(self)
        self._events: deque[Head | bytes | Malformed] = deque()
        self._unparsed = 0
        self.in_body = False
        self.on_message_begin()

    @property
    def pending(self) -> bool:
        return bool(self._events)

    async def head(self) -> Head:
        while not self._events:
            await self._fill()
        event = self._events.popleft()
        if isinstance(event, Head):
            self.in_body = True
            return event
        raise event if isinstance(event, Malformed) else Malformed("a body without a head")

    def whole_body(self) -> bytes | None:
        """The rest of the body, if all of it has arrived."""
        if _END not in self._events:
            return None
        body = self._take()
        self._events.popleft()
        self.in_body = False
        return body

    async def piece(self) -> bytes:
        """More of the body, or nothing at its end."""
        while self.in_body:
            if piece := self._take():
                return piece
            if not self._events:
                await self._fill()
            elif isinstance(self._events[0], Malformed):
                raise self._events[0]
            else:
                self._events.popleft()
                self.in_body = False
        return _END

    def _take(self) -> bytes:
        pieces = []
        while self._events and isinstance(piece := self._events[0], bytes) and piece:
            pieces.append(piece)
            self._events.popleft()
        return b"".join(pieces)

    async def _fill(self) -> None:
        data = await self._reader.read(PIECE_SIZE if self.in_body else MAX_HEAD_SIZE)
        if not data:
            raise EOFError
        self.received += len(data)
        self._feed(data)
        self._unparsed = 0 if self._events else self._unparsed + len(data)
        if self._unparsed > MAX_HEAD_SIZE:
            self._events.append(Oversized())

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._after_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                # The parser's messages do not quote the input, except those about a URL.
                cause = "Invalid target" if "url" in str(error).lower() else str(error)
                self._events.append(Malformed(cause))
                return

    def _after_upgrade(self, rest: bytes) -> bytes:
        """What to parse next. The parser stops at any offer to upgrade, and skips its body."""
        head = self._events[-2]
        if not isinstance(head, Head) or head.websocket or head.status or head.method == "CONNECT":
            self.leftover = rest
            return b""
        # Only WebSocket is passed on, so parse this request again as if it had made no offer.
        self._events.pop()
        self._events.pop()
        self._parser = self._kind(self)
        line = b"%b %b HTTP/%b\r\n" % (head.method.encode(), head.text, head.version.encode())
        fields = (b"%b: %b\r\n" % pair for pair in head.headers if pair[0].lower() != b"upgrade")
        return line + b"".join(fields) + b"\r\n" + rest

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._text = b""
        self._headers: Headers = []
        self._size = 0

    def on_url(self, part: bytes) -> None:
        self._text += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._size += len(name) + len(value) + 4
        self._headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        self._headers = []  # Trailers are parsed into this, and not forwarded.
        if self._size + len(self._text) > MAX_HEAD_SIZE:
            self._events.append(Oversized())
            return
        fields = {name.lower(): value for name, value in headers}
        if len(fields) < len(headers):
            repeated: dict[bytes, list[bytes]] = {name: [] for name in fields}
            for name, value in headers:
                repeated[name.lower()].append(value)
            fields = {name: b",".join(values) for name, values in repeated.items()}
        if isinstance(parser, httptools.HttpRequestParser):
            method, status = parser.get_method().decode(), 0
        else:
            method, status = "", parser.get_status_code()
        version, alive = parser.get_http_version(), parser.should_keep_alive()
        websocket = parser.should_upgrade() and fields.get(b"upgrade", b"").lower() == b"websocket"
        self._events.append(
            Head(method, status, self._text, version, headers, fields, alive, websocket)
        )

    def on_body(self, piece: bytes) -> None:
        if piece:
            self._events.append(piece)

    def on_message_complete(self) -> None:
        self._events.append(_END)


def write_head(line: bytes, headers: Headers, hop_headers: bytes) -> bytes:
    """A head with the end-to-end headers as they are, and then those of this hop."""
    kept = [b"%b: %b\r\n" % pair for pair in headers if pair[0].lower() not in _HOP_BY_HOP]
    head = b"%b\r\n%b%b\r\n" % (line, b"".join(kept), hop_headers)
    if not head.count(b"\n") == head.count(b"\r") == len(kept) + hop_headers.count(b"\n") + 2:
        raise Malformed("a line break within a header")  # A swapped value must not add a header.
    return head


def framing(length: int | None) -> bytes:
    return (
        b"Transfer-Encoding: chunked\r\n" if length is None else b"Content-Length: %d\r\n" % length
    )


def is_framed(headers: Headers) -> bool:
    return any(name.lower() in _FRAMING for name, _ in headers)


def chunk(piece: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(piece), piece)
