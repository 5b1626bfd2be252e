"""Inspects a request before it is sent: for leaks, and for the patterns of body rules."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from typing import TypeVar

from midwatch.gateway.credentials.decoding import decoded
from midwatch.gateway.messages import Body, Refusal, Request
from midwatch.model.network.rules import Rule
from midwatch.model.secrets.leaks import BASE_UNPACK_BYTES, MAX_RATIO, Detector, Scan, spellings
from midwatch.model.units import KiB, MiB, format_size

T = TypeVar("T")

_MAX_INLINE_SCAN = 16 * KiB  # Larger data is scanned in a thread, off the shared event loop.
_HELD_BACK = 64 * KiB
_MAX_MATCHED_BODY = 8 * MiB


class Inspector:
    def __init__(self, detector: Detector, threads: Executor) -> None:
        self._detector = detector
        self._threads = threads
        self.whole_body = asyncio.Lock()  # Held while a whole body is in memory to be checked.

    async def check(self, request: Request, layers: list[bytes]) -> None:
        """Refuse a request that carries a secret. A streamed body is checked as it is sent."""
        body = request.body
        head = b"\0".join([request.target, *[value for _, value in request.headers]])
        await self._scan(b"%b\0%b" % (head, body.whole or b""))
        if layers:
            limit = BASE_UNPACK_BYTES + MAX_RATIO * await body.spool()
            try:
                await self._feed_all(_unpacked(body, layers), limit)
            except _Unreadable:  # An unknown encoding, such as Snappy, may still have literals.
                await self._feed_all(aiter(body), limit)
        elif body.whole is None:
            request.body = Body(self._checked(body), body.length)
            request.body.reserve = body.reserve

    async def matching(
        self, body: Body, layers: list[bytes], rules: Sequence[Rule]
    ) -> tuple[Rule, ...]:
        """The rules whose pattern occurs in the body, in any supported encoding."""
        if (body.length or 0) > _MAX_MATCHED_BODY or await body.spool() > _MAX_MATCHED_BODY:
            raise _too_large(rules[0])
        async with self.whole_body:
            content = bytearray()
            async for piece in _unpacked(body, layers):
                content += piece
                if len(content) > _MAX_MATCHED_BODY:
                    raise _too_large(rules[0])
            return await self._in_pool(lambda: _matching(bytes(content), rules))

    async def _checked(self, body: Body) -> AsyncIterator[bytes]:
        """Hold back each piece until a secret that starts in it would have been detected."""
        scan, size = Scan(self._detector), 0
        held: deque[bytes] = deque()
        async for piece in body:
            await self._feed(scan, piece)
            held.append(piece)
            size += len(piece)
            while size - len(held[0]) >= _HELD_BACK:
                size -= len(held[0])
                yield held.popleft()
        yield b"".join(held)

    async def _scan(self, data: bytes) -> None:
        if len(data) <= _MAX_INLINE_SCAN:
            found, packed = self._detector.quick_scan(data)
            if found:
                raise _leak(found)
            if not packed:
                return
        await self._feed(Scan(self._detector), data)

    async def _feed_all(self, pieces: AsyncIterator[bytes], limit: int) -> None:
        scan = Scan(self._detector)
        async for piece in pieces:
            await self._feed(scan, piece)
            if (limit := limit - len(piece)) < 0:
                return

    async def _feed(self, scan: Scan, piece: bytes) -> None:
        if found := await self._in_pool(lambda: scan.feed(piece)):
            raise _leak(found)

    async def _in_pool(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


class _Unreadable(Refusal):
    pass


async def _unpacked(body: Body, layers: list[bytes]) -> AsyncIterator[bytes]:
    try:
        async for piece in decoded(body, layers):
            yield piece
    except Refusal:
        raise _Unreadable(
            415,
            "malformed",
            "A body rule cannot be applied to this Content-Encoding; send the body uncompressed.",
        ) from None


def _matching(content: bytes, rules: Sequence[Rule]) -> tuple[Rule, ...]:
    texts = spellings(content)
    return tuple(rule for rule in rules if any(map(rule.body.search, texts)))


def _too_large(rule: Rule) -> Refusal:
    return Refusal(
        403,
        "too_large",
        f"A body over {format_size(_MAX_MATCHED_BODY)} cannot be checked against the rule "
        f"{rule.text}; send less at a time.",
    )


def _leak(found: str) -> Refusal:
    return Refusal(
        403,
        "leak",
        f"Midwatch refused this request, as it carries {found}; move keys out of the workspace "
        "with `midwatch secret import`, or list the host in `leak_check.skip`.",
    )
