"""A run's output: sealed segments in the bucket, in order, across all its attempts."""

import secrets
import struct
import time
from base64 import b64encode
from collections.abc import Iterator

from midwatch.model.access import Caller, Right
from midwatch.model.runs.run import OPEN, Attempt, LogChunk, LogPage
from midwatch.model.units import KiB, MiB, format_size, pluralize
from midwatch.records import attempts, logs, runs
from midwatch.records.logs import Segment
from midwatch.service import access, disk
from midwatch.service.context import Context
from midwatch.storage.blobs import Blobs

STDOUT, STDERR = 1, 2

_FORMAT = b"\x01"
_FRAME = struct.Struct(">BI")  # The stream and the length, before each piece of output.
_SEGMENT_BYTES = 1 * MiB
_SEGMENT_FRAMES = 20_000
_PAGE_BYTES = 2 * MiB
_PAGE_SEGMENTS = 100
_TAIL_BYTES = 64 * KiB
_ROOM_WAIT_SECONDS = 10  # Long enough for the worker to remove a sandbox that filled the disk.


class LogWriter:
    """Stores an attempt's output, resuming where an earlier writer stopped."""

    def __init__(self, ctx: Context, attempt: Attempt, *, promptly: bool = False) -> None:
        self._ctx, self._attempt, self._promptly = ctx, attempt, promptly
        with ctx.db.read() as tx:
            last, row = logs.last(tx, attempt.run_id), attempts.get(tx, attempt)
        self._start = self._end = last.end if last else 0  # Of the segment being gathered.
        self._frames: list[tuple[int, bytearray]] = []
        self._began = self._flushed = time.monotonic()
        self._dropped, self._last_dropped = row.log_dropped, b""
        self._limit = ctx.settings.max_log
        self._waiting_since: float | None = None
        self.offset = self.stored_offset = row.log_offset
        self.tail = tail(ctx, attempt, _TAIL_BYTES) if self.offset else b""

    def write(self, stream: int, data: bytes, offset: int) -> None:
        self.offset = offset
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        allowed = max(0, self._limit - self._end)
        self._append(stream, data[:allowed])
        if excess := data[allowed:]:
            self._dropped += len(excess)
            self._last_dropped = (self._last_dropped + excess)[-_TAIL_BYTES:]

    @property
    def due(self) -> bool:
        pending, now = self.offset - self.stored_offset, time.monotonic()
        if pending >= _SEGMENT_BYTES or len(self._frames) >= _SEGMENT_FRAMES:
            return True
        if self._promptly:  # For a terminal. The short pause gathers what came during a flush.
            return pending > 0 and now - self._flushed >= 0.003
        # Often at first, when someone may be watching. Then every 5 s, or 17,000 objects a day.
        return pending > 0 and now - self._flushed >= min(5, (now - self._began) / 100 + 0.1)

    def may_flush(self) -> bool:
        """Whether to flush now. A long log waits for room on the disk, and is then cut short."""
        if self._end <= _SEGMENT_BYTES or disk.fits(self._ctx.settings, self._end):
            self._waiting_since = None
            return True
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > _ROOM_WAIT_SECONDS:
            self._limit = min(self._limit, self._end)
        return self._end >= self._limit

    @property
    def overflowing(self) -> bool:
        return self._end - self._start > 16 * _SEGMENT_BYTES

    def flush(self, warning: str | None = None) -> None:
        """Once this returns, the guest may forget its output up to `stored_offset`."""
        ctx, attempt = self._ctx, self._attempt
        # A unique name, so that a writer that has been fenced overwrites nothing.
        blob = f"logs/{attempt.run_id}/{self._start}-{secrets.token_hex(4)}"
        if frames := b"".join(_FRAME.pack(s, len(data)) + data for s, data in self._frames):
            Blobs(ctx.bucket, ctx.keyring, attempt.tenant_id).put(blob, _FORMAT + frames)
        with ctx.db.write(attempt.tenant_id) as tx:
            run = runs.fence(tx, attempt)
            attempts.update(tx, attempt, log_offset=self.offset, log_dropped=self._dropped)
            if frames:
                logs.add(tx, Segment(run.id, self._start, self._end, attempt.number, blob))
            if warning:
                runs.add_warnings(tx, run, [warning])
        self._frames, self._start = [], self._end
        self.stored_offset, self._flushed = self.offset, time.monotonic()

    def finish(self) -> None:
        """If the log passed its limit, store its very end too, since errors are printed last."""
        if self._dropped:
            if self._end >= (max_log := self._ctx.settings.max_log):
                cause = f"The log passed {format_size(max_log)}"
            else:
                cause = "The server's disk was down to its reserve"
            lost = pluralize(self._dropped - len(self._last_dropped), "byte was", "bytes were")
            warning = f"{cause}, so {lost} left out."
            self._append(STDERR, f"\nmidwatch: {warning}\n".encode())
            self._append(STDOUT, self._last_dropped)
            self._dropped = 0
            self.flush(warning)
        elif self._frames:
            self.flush()

    def _append(self, stream: int, data: bytes) -> None:
        if data and self._frames and self._frames[-1][0] == stream:
            self._frames[-1][1].extend(data)
        elif data:
            self._frames.append((stream, bytearray(data)))
        self._end += len(data)


def read(ctx: Context, caller: Caller, tenant_name: str, run_id: str, offset: int) -> LogPage:
    """A page of the log from `offset`, which counts from the end if it is negative."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        run = runs.named(tx, tenant.id, run_id)
        size = last.end if (last := logs.last(tx, run.id)) else 0
        start = max(0, size + offset) if offset < 0 else min(offset, size)
        segments = logs.reaching_past(tx, run.id, start, _PAGE_SEGMENTS)
    segments = [segment for segment in segments if segment.start < start + _PAGE_BYTES]
    chunks: list[LogChunk] = [
        {
            "attempt": segment.attempt,
            "stream": "stdout" if stream == STDOUT else "stderr",
            "data": b64encode(data).decode(),
        }
        for segment in segments
        for stream, data in _frames(ctx, tenant.id, segment, start)
    ]
    end = segments[-1].end if segments else start
    finished = run.status not in OPEN and end == size
    return {"chunks": chunks, "start": start, "end": end, "size": size, "finished": finished}


def tail(ctx: Context, run: runs.Run | Attempt, count: int) -> bytes:
    run_id = run.run_id if isinstance(run, Attempt) else run.id
    with ctx.db.read() as tx:
        segments = logs.newest(tx, run_id, _PAGE_SEGMENTS)
    start = max(0, segments[-1].end - count) if segments else 0
    wanted = (segment for segment in segments if segment.end > start)
    return b"".join(data for s in wanted for _, data in _frames(ctx, run.tenant_id, s, start))


def output_of(ctx: Context, attempt: Attempt) -> Iterator[tuple[int, bytes]]:
    """All that one attempt printed, each piece with its stream."""
    offset = 0
    while True:
        with ctx.db.read() as tx:
            segments = logs.reaching_past(tx, attempt.run_id, offset, _PAGE_SEGMENTS)
        if not segments:
            return
        for segment in segments:
            if segment.attempt == attempt.number:
                yield from _frames(ctx, attempt.tenant_id, segment, 0)
        offset = segments[-1].end


def _frames(
    ctx: Context, tenant_id: str, segment: Segment, start: int
) -> Iterator[tuple[int, bytes]]:
    content = Blobs(ctx.bucket, ctx.keyring, tenant_id).get(segment.blob)
    position, skip = len(_FORMAT), start - segment.start
    while position < len(content):
        stream, length = _FRAME.unpack_from(content, position)
        position += _FRAME.size + length
        if skip < length:
            yield stream, content[position - length + max(0, skip) : position]
        skip -= length
