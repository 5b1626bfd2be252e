"""Copies a job's traced system calls into the audit log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from midwatch.model.errors import Fenced
from midwatch.model.runs.run import Attempt
from midwatch.records import runs
from midwatch.sandbox.guest import Sandbox
from midwatch.sandbox.trace.summary import TraceEntry
from midwatch.service.audit import audit_log
from midwatch.service.context import Context

log = structlog.get_logger()

_INTERVAL_SECONDS = 1.0
_LOST: TraceEntry = (
    "syscall.lost",
    {"message": "The rest of this attempt's calls went unrecorded."},
)


@contextmanager
def recording(ctx: Context, attempt: Attempt, sandbox: Sandbox) -> Iterator[None]:
    """Record what the job does while this is open, and end with the totals."""
    if ctx.settings.trace == "off":
        yield
        return
    recorder, over = _Recorder(ctx, attempt, sandbox), threading.Event()

    def store_periodically() -> None:
        while not over.wait(_INTERVAL_SECONDS):
            recorder.store(last=False)

    thread = threading.Thread(target=store_periodically, name="syscalls", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        recorder.store(last=True)


class _Recorder:
    def __init__(self, ctx: Context, attempt: Attempt, sandbox: Sandbox) -> None:
        self._ctx = ctx
        self._attempt = attempt
        self._sandbox = sandbox
        self._done = False

    def store(self, last: bool) -> None:
        """What cannot be stored now stays with the reader for the next time."""
        if self._done:
            return
        notes = self._sandbox.trace(last=last)
        if notes == []:
            return
        attempt, entries = self._attempt, notes or [_LOST]
        try:
            with self._ctx.db.write(attempt.tenant_id) as tx:
                runs.fence(tx, attempt)
                audit_log.record_many(
                    self._ctx, tx, attempt.tenant_id, audit_log.JOB, entries, attempt.run_id
                )
        except Fenced:
            self._done = True
        except Exception as error:  # Tracing must not fail the job.
            log.warning("syscalls_not_stored", run_id=attempt.run_id, error=str(error))
        else:
            self._done = notes is None
            self._sandbox.trace(stored=len(notes or ()))
