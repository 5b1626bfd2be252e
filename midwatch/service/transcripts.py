"""A run's transcript: sealed segments in the bucket, in order, as its log is."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Fenced
from midwatch.model.llm.transcript import MAX_SIZE, TranscriptEntry, TranscriptPage
from midwatch.model.runs.run import OPEN, Attempt
from midwatch.model.units import MiB
from midwatch.records import logs, runs, tasks
from midwatch.records.logs import Segment, transcript_segments
from midwatch.service import access, disk
from midwatch.service.context import Context
from midwatch.storage.blobs import Blobs

_FORMAT = b"\x01"
_PAGE_BYTES = 1 * MiB
_PAGE_SEGMENTS = 100


def max_size(ctx: Context) -> int:
    return min(MAX_SIZE, ctx.settings.max_log)


def stored_size(ctx: Context, run_id: str) -> int:
    with ctx.db.read() as tx:
        last = logs.last(tx, run_id, transcript_segments)
    return last.end if last else 0


def append(ctx: Context, attempt: Attempt, lines: bytes) -> None:
    """Store more entries. Those of an attempt that is over are dropped."""
    with suppress(Fenced):
        with ctx.db.read() as tx:
            runs.fence(tx, attempt)
        size = stored_size(ctx, attempt.run_id) + len(lines)
        if size > _PAGE_BYTES and not disk.fits(ctx.settings, size):
            raise disk.DiskFull
        blob = f"transcripts/{attempt.run_id}/{secrets.token_hex(8)}"
        Blobs(ctx.bucket, ctx.keyring, attempt.tenant_id).put(blob, _FORMAT + lines)
        with ctx.db.write(attempt.tenant_id) as tx:
            run = runs.fence(tx, attempt)
            start = last.end if (last := logs.last(tx, run.id, transcript_segments)) else 0
            segment = Segment(run.id, start, start + len(lines), attempt.number, blob)
            logs.add(tx, segment, transcript_segments)


def lines_of(ctx: Context, attempt: Attempt) -> Iterator[bytes]:
    """What was stored for this attempt, as it was given to `append`."""
    offset = 0
    while segments := _page(ctx, attempt.run_id, offset):
        for segment in segments:
            if segment.attempt == attempt.number:
                yield from _lines(ctx, attempt.tenant_id, segment)
        offset = segments[-1].end


def read(
    ctx: Context, caller: Caller, tenant_name: str, run_id: str, offset: int
) -> TranscriptPage:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        run = runs.named(tx, tenant.id, run_id)
        may_grow = run.status in OPEN and (not run.digest or tasks.spec_of(tx, run).transcript)
    segments = _page(ctx, run.id, offset)
    entries: list[TranscriptEntry] = [
        json.loads(line)["entry"] for s in segments for line in _lines(ctx, tenant.id, s)
    ]
    end = segments[-1].end if segments else offset
    more = end < stored_size(ctx, run.id)
    return {"entries": entries, "more": more, "end": end, "finished": not (more or may_grow)}


def _page(ctx: Context, run_id: str, offset: int) -> list[Segment]:
    with ctx.db.read() as tx:
        segments = logs.reaching_past(tx, run_id, offset, _PAGE_SEGMENTS, transcript_segments)
    return [segment for segment in segments if segment.start < offset + _PAGE_BYTES]


def _lines(ctx: Context, tenant_id: str, segment: Segment) -> list[bytes]:
    content = Blobs(ctx.bucket, ctx.keyring, tenant_id).get(segment.blob)
    return content[len(_FORMAT) :].splitlines()
