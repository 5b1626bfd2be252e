"""Scrubs real secret values from the replies of the hosts that they are bound to."""

import struct
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import replace

from midwatch.gateway.credentials.decoding import decoded, encodings, uncompressed
from midwatch.gateway.credentials.scrubber import Scrubber
from midwatch.gateway.messages import PIECE_SIZE, Body, Refusal, Response
from midwatch.model.units import MiB, format_size

_MAX_FRAME_SIZE = 16 * MiB
_MAX_CONTROL_PAYLOAD = 125


def scrub_head(response: Response, scrubber: Scrubber) -> None:
    head = b"\n".join([response.phrase, *map(b":".join, response.headers)])
    if scrubber.clean(head) != head:
        response.phrase = scrubber.clean(response.phrase)
        response.headers = [(scrubber.clean(n), scrubber.clean(v)) for n, v in response.headers]


async def scrub_body(response: Response, scrubber: Scrubber) -> Response:
    """A small reply with nothing to take out stays as it is. Any other arrives uncompressed."""
    body, layers = response.body, encodings(response.headers)
    whole = body.whole
    if whole is None and body.length is not None and not is_event_stream(response):
        whole = await body.read(PIECE_SIZE)
    if whole == b"":
        return response
    if whole is not None:
        clean = scrubber.clean(whole)
        if not layers:
            return response if clean == whole else replace(response, body=Body(clean))
        if clean == whole and not await _holds_any(decoded(body, layers), scrubber):
            return response
    response = uncompressed(response)
    length = response.body.length if scrubber.keeps_length else None
    return replace(response, body=Body(_scrubbed(response.body, scrubber), length))


def is_event_stream(response: Response) -> bool:
    return (response.header(b"content-type") or b"").lower().startswith(b"text/event-stream")


class FrameScrubber:
    """Scrubs what a server sends on a WebSocket that has no extension, frame by frame."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._received = bytearray()
        self._held = b""  # The unsent end of a fragmented message.

    def __call__(self, data: bytes) -> bytes:
        self._received += data
        frames = []
        while (frame := self._next()) is not None:
            first, payload = frame
            if first & 0x08:
                payload = self._scrubber.clean(payload)[:_MAX_CONTROL_PAYLOAD]
            elif first & 0x80:
                payload, self._held = self._scrubber.clean(self._held + payload), b""
            else:
                payload, self._held = self._scrubber.split(self._held + payload)
            frames += [_frame_head(first, len(payload)), payload]
        return b"".join(frames)

    def _next(self) -> tuple[int, bytes] | None:
        data = self._received
        if len(data) < 2 or len(data) < (start := {126: 4, 127: 10}.get(data[1], 2)):
            return None
        length = int.from_bytes(data[2:start]) if start > 2 else data[1]
        if data[0] & 0x70 or data[1] & 0x80 or length > _MAX_FRAME_SIZE:
            raise Refusal(
                502,
                "reply_unreadable",
                f"A WebSocket frame is masked, compressed or over {format_size(_MAX_FRAME_SIZE)}, "
                "so it cannot be checked for secrets; have the server send plain, smaller ones.",
            )
        if len(data) < start + length:
            return None
        frame = data[0], bytes(data[start : start + length])
        del data[: start + length]
        return frame


def _frame_head(first: int, length: int) -> bytes:
    if length < 126:
        return bytes((first, length))
    if length < 2**16:
        return struct.pack("!BBH", first, 126, length)
    return struct.pack("!BBQ", first, 127, length)


async def _scrubbed(pieces: AsyncIterable[bytes], scrubber: Scrubber) -> AsyncIterator[bytes]:
    held = b""
    async for piece in pieces:
        ready, held = scrubber.split(held + piece)
        if ready:
            yield ready
    if held:
        yield held


async def _holds_any(pieces: AsyncIterable[bytes], scrubber: Scrubber) -> bool:
    held = b""
    async for piece in pieces:
        data = held + piece
        if scrubber.clean(data) != data:
            return True
        held = scrubber.split(data)[1]
    return False
