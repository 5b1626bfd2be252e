"""Requests and responses on their way through the gateway."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import IO

from midwatch.model.network.hostnames import Destination
from midwatch.model.units import GiB, KiB, format_size

__all__ = ["Body", "Destination", "Headers", "Refusal", "Request", "Response", "Send"]

# In the order and the case in which they were sent.
Headers = list[tuple[bytes, bytes]]

PIECE_SIZE = 256 * KiB
_MAX_SPOOL_SIZE = 5 * GiB  # S3's own limit for one PUT.


class Refusal(Exception):
    """An error reply from the gateway itself. The job gets `message`; the audit log, `reason`."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.reply: Response | None = None  # Sent in place of the usual HTTP error, if set.
        self.after_sending = False  # The server may have acted on the request.


class Body:
    """Content without its framing. It can be iterated once, or any number of times once spooled.

    `length` is None while it is unknown. Whoever sends a body frames it by that length, so a
    changed body needs no change to `Content-Length` or `Transfer-Encoding`.
    """

    __slots__ = ("_file", "_source", "length", "reserve", "whole")

    def __init__(self, source: bytes | AsyncIterator[bytes] = b"", length: int | None = None):
        self.whole = source if isinstance(source, bytes) else None  # Set if it is all in memory.
        self.length = len(source) if isinstance(source, bytes) else length
        self.reserve: Callable[[int], None] | None = None  # Called before each disk write.
        self._source = None if isinstance(source, bytes) else source
        self._file: IO[bytes] | None = None

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._source or self._replay()

    async def spool(self) -> int:
        """Buffer the whole body, in a temporary file if it is large, and return its length."""
        if self._source is not None:
            held = bytearray()
            self.length = 0
            async for piece in self._source:
                held += piece
                self.length += len(piece)
                if len(held) > PIECE_SIZE:
                    await self._spill(held)
            if self._file:
                await self._spill(held)
            else:
                self.whole = bytes(held)
            self._source = None
        return self.length or 0

    async def read(self, limit: int) -> bytes | None:
        """All of it, or None if it is longer than `limit`. It can still be sent either way."""
        if (self.length or 0) > limit or await self.spool() > limit:
            return None
        return self.whole if self.whole is not None else b"".join([p async for p in self])

    async def take(self, limit: int) -> bytes | None:
        """Like `read`, but in memory alone, and it cannot be sent afterwards."""
        content = bytearray()
        async for piece in self:
            content += piece
            if len(content) > limit:
                return None
        return bytes(content)

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def _spill(self, held: bytearray) -> None:
        if (self.length or 0) > _MAX_SPOOL_SIZE:
            limit = format_size(_MAX_SPOOL_SIZE)
            raise Refusal(413, "too_large", f"This body is over {limit}; send it in parts.")
        if self.reserve:
            self.reserve(len(held))
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        await asyncio.to_thread(self._file.write, held)
        self._file.flush()
        held.clear()

    async def _replay(self) -> AsyncIterator[bytes]:
        if self.whole:
            yield self.whole
        elif self._file:
            for offset in range(0, self.length or 0, PIECE_SIZE):
                yield await asyncio.to_thread(os.pread, self._file.fileno(), PIECE_SIZE, offset)


class _Message:
    __slots__ = ()
    headers: Headers

    def header(self, name: bytes) -> bytes | None:
        """The first value under this name, which must be given in lower case."""
        for key, value in self.headers:
            if key.lower() == name:
                return value
        return None


@dataclass(slots=True)
class Request(_Message):
    """A request as the job sent it. A copy made by `dataclasses.replace` shares `secrets_used`."""

    destination: Destination
    method: str
    target: bytes  # Path and query.
    headers: Headers
    body: Body = field(default_factory=Body)
    path: str = "/"  # As the rules saw it: decoded, and without dot segments.
    secrets_used: set[str] = field(default_factory=set)  # Names, for the audit log.

    @property
    def sent_path(self) -> str:
        return self.target.partition(b"?")[0].decode("latin-1")


async def _nothing() -> None:
    pass


@dataclass(slots=True)
class Response(_Message):
    """The receiver must call `aclose`, whether or not it read the body."""

    status: int
    headers: Headers
    body: Body = field(default_factory=Body)
    aclose: Callable[[], Awaitable[None]] = _nothing
    phrase: bytes = b""

    def __post_init__(self) -> None:
        self.phrase = self.phrase or _PHRASES.get(self.status, b"")


_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}

# Sends a request to its destination, over verified TLS if that is https. Raises Refusal.
Send = Callable[[Request], Awaitable[Response]]
