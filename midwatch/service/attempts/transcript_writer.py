"""Stores an attempt's transcript while its gateway runs."""

import asyncio
from contextlib import suppress

import structlog

from midwatch.gateway.credentials.broker import Credentials
from midwatch.gateway.credentials.transcript import TranscriptRecorder
from midwatch.model.errors import Fenced, MidwatchError
from midwatch.model.runs.run import Attempt
from midwatch.model.units import format_size
from midwatch.records import runs
from midwatch.service import transcripts
from midwatch.service.context import Context
from midwatch.threads import in_thread

log = structlog.get_logger()

_BATCH_SECONDS = 1.0
_CLOSE_SECONDS = 10  # Ending a run must not depend on storage.


class TranscriptWriter:
    def __init__(self, ctx: Context, attempt: Attempt, credentials: Credentials) -> None:
        """Blocks, and makes the attempt's meter record a transcript."""
        self._ctx, self._attempt = ctx, attempt
        room = transcripts.max_size(ctx) - transcripts.stored_size(ctx, attempt.run_id)
        self._recorder = TranscriptRecorder(attempt.number, room, credentials.redact, ctx.now)
        with suppress(MidwatchError):  # Then the conversation so far is recorded once more.
            self._recorder.resume(transcripts.lines_of(ctx, attempt))
        credentials.meter.transcript = self._recorder
        self._unstored = b""
        self._closing = asyncio.Event()

    def start(self) -> None:
        self._task = asyncio.create_task(self._store_periodically())

    async def close(self) -> None:
        self._closing.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, _CLOSE_SECONDS)
        if self._unstored or self._recorder.take():
            warning = "The end of the transcript could not be stored, so it is missing."
        elif self._recorder.is_full:
            limit = format_size(transcripts.max_size(self._ctx))
            warning = f"The transcript reached {limit}, so its later turns are left out."
        else:
            return
        await asyncio.to_thread(self._warn, warning)

    async def _store_periodically(self) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                last = await asyncio.wait_for(self._closing.wait(), _BATCH_SECONDS)
            self._unstored += self._recorder.take()
            if self._unstored:
                try:
                    await asyncio.wrap_future(in_thread(self._store))
                except MidwatchError as error:
                    log.warning("gateway.transcript_not_stored", error=str(error))

    def _store(self) -> None:
        """On a thread of its own: while storage hangs, it must take none from the shared pool."""
        transcripts.append(self._ctx, self._attempt, self._unstored)
        self._unstored = b""

    def _warn(self, warning: str) -> None:
        with suppress(Fenced), self._ctx.db.write(self._attempt.tenant_id) as tx:
            runs.warn_once(tx, runs.fence(tx, self._attempt), warning)
