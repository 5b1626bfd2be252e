"""One connection from a sandbox."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from midwatch.gateway.decision_log import Flow
from midwatch.gateway.dialer import Streams, write
from midwatch.gateway.messages import PIECE_SIZE, Refusal
from midwatch.gateway.session import AttemptSession


class ClientConnection:
    """The listener checks each one periodically, and cancels it if timed out or now denied."""

    def __init__(self) -> None:
        self.task: asyncio.Task[None] | None = None
        self.writer: asyncio.StreamWriter | None = None
        self.flow: Flow | None = None  # Set while an allowed request or tunnel is in progress.
        self.streaming = False  # A reply is being relayed, and the job may disconnect meanwhile.
        self.deadline = math.inf
        self.refusal: Refusal | None = None

    def set_timeout(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def cancel(self, reason: Refusal | None = None) -> None:
        if self.task and not self.task.cancelling():
            self.refusal = reason
            self.task.cancel()


async def splice(
    session: AttemptSession,
    client: ClientConnection,
    job: Streams,
    server: Streams,
    scrub: Callable[[bytes], bytes] | None = None,
    watch: Callable[[bytes], Awaitable[None]] | None = None,
) -> None:
    """Copy both ways until both have ended, or either fails. `watch` sees what the job sends."""
    flow = client.flow
    assert flow is not None

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        outward = writer is server[1]
        while data := await reader.read(PIECE_SIZE):
            client.set_timeout(session.limits.idle_seconds)
            if outward:
                if watch:
                    await watch(data)
                await session.live_policy.confirm(flow)
            session.decisions.count(*((len(data), 0) if outward else (0, len(data))))
            write(writer, scrub(data) if scrub and not outward else data)
            await writer.drain()
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()
        else:
            writer.close()  # TLS has no half-close.

    copies = [
        asyncio.create_task(copy(job[0], server[1])),
        asyncio.create_task(copy(server[0], job[1])),
    ]
    try:
        await asyncio.gather(*copies)
    finally:
        for task in copies:
            task.cancel()
        await asyncio.gather(*copies, return_exceptions=True)
