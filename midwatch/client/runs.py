"""`client.runs`."""

import time
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from itertools import islice
from typing import Any, Literal, NamedTuple, cast

from midwatch.client.connection import Namespace
from midwatch.model.errors import RateLimited, Unavailable
from midwatch.model.files.types import Pushed
from midwatch.model.llm.budgets import ModelCall
from midwatch.model.llm.transcript import TranscriptEntry, TranscriptPage
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.model.pipelines.views import Pipeline
from midwatch.model.runs.run import OPEN, LogPage, Record, Restriction
from midwatch.model.units import format_time

_LONG_POLL_SECONDS = 25
_TRANSCRIPT_POLL_SECONDS = 1
OUTAGE_SECONDS = 120  # A run outlives a restart of the server, and so should a wait for it.


class Output(NamedTuple):
    attempt: int
    stream: Literal["stdout", "stderr"]
    data: bytes


class Runs(Namespace):
    def start(
        self,
        task: str,
        params: Mapping[str, str] | None = None,
        *,
        id: str | None = None,
        at: datetime | None = None,
        for_time: date | str | None = None,
        pipeline: bool = False,
    ) -> Record:
        """Queue a run. The same `id` never starts a second one.

        `for_time` is a date or a time that it stands for. With `pipeline`, the task's roots are
        started in its place, and the record is the first one's.
        """
        body: dict[str, Any] = {"task": task, "params": dict(params or {}), "id": id}
        body["at"] = at and format_time(at)
        if for_time is not None or pipeline:
            body |= {"for": for_time and str(for_time), "pipeline": pipeline}
        return cast(Record, self._call("POST", "runs", json=body))

    def retry(self, run: str) -> Record:
        """Queue another run of its task, with the same time, params and event."""
        return cast(Record, self._call("POST", "runs", run, "retry"))

    def pipeline(self, run: str) -> Pipeline:
        """The pipeline run that this run is part of."""
        return cast(Pipeline, self._call("GET", "runs", run, "pipeline"))

    def get(self, run: str) -> Record:
        return cast(Record, self._call("GET", "runs", run))

    def wait(self, run: str, timeout: float | None = None) -> Record:
        """The record once the run is over, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            wait = max(0, min(_LONG_POLL_SECONDS, deadline - time.monotonic()))
            record: Record = self._long_poll(run, wait=wait)
            if record["status"] not in OPEN or time.monotonic() >= deadline:
                return record

    def output(
        self, run: str, *, follow: bool = False, offset: int = 0, promptly: bool = False
    ) -> Iterator[Output]:
        """What the job printed, from a byte offset, which counts from the end if negative.

        `promptly` is for a terminal: the server checks less often the longer a request waits.
        """
        wait = follow * (1 if promptly else _LONG_POLL_SECONDS)
        while True:
            page: LogPage = self._long_poll(run, "log", offset=offset, wait=wait)
            for chunk in page["chunks"]:
                yield Output(chunk["attempt"], chunk["stream"], b64decode(chunk["data"]))
            offset = page["end"]
            if page["finished"] or (offset == page["size"] and not follow):
                return

    def logs(self, run: str) -> bytes:
        """All output so far, both streams in the order in which they came."""
        return b"".join(output.data for output in self.output(run))

    def calls(self, run: str) -> list[ModelCall]:
        """The run's model calls, oldest first, each with its tokens and its cost."""
        return [*self._pages("runs", run, "calls", limit=MAX_PAGE_SIZE)]

    def transcript(self, run: str) -> list[TranscriptEntry]:
        """What the run and its models have said so far. Treat it as hostile text."""
        return [*self._transcript(run, follow=False)]

    def follow_transcript(self, run: str) -> Iterator[TranscriptEntry]:
        """Like `transcript`, but as the entries come, until the run is over."""
        return self._transcript(run, follow=True)

    def cancel(self, run: str) -> Record:
        return cast(Record, self._call("POST", "runs", run, "cancel"))

    def pause(self, run: str) -> Record:
        return cast(Record, self._call("POST", "runs", run, "pause"))

    def resume(self, run: str) -> Record:
        return cast(Record, self._call("POST", "runs", run, "resume"))

    def undo(self, run: str) -> Pushed:
        """Revert the run's changes in a new version. `conflicts` has what changed again since."""
        return cast(Pushed, self._call("POST", "runs", run, "undo"))

    def restrict(
        self,
        run: str,
        *,
        deny: Iterable[str] = (),
        revoke: Iterable[str] = (),
        budget: Decimal | str | None = None,
    ) -> Restriction:
        """Restrict a live run. Once this returns, no later request uses what was withdrawn."""
        body = {
            "deny": [*deny],
            "revoke": [*revoke],
            "budget": None if budget is None else str(budget),
        }
        return cast(Restriction, self._call("POST", "runs", run, "restrict", json=body))

    def list(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        limit: int | None = None,
    ) -> list[Record]:
        """Records, newest first."""
        return [*self.iterate(task=task, status=status, since=since, limit=limit)]

    def iterate(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: datetime | None = None,
        limit: int | None = None,
    ) -> Iterator[Record]:
        """Like `list`, but fetched as they are needed."""
        records = self._pages(
            "runs",
            task=task,
            status=status,
            since=since and format_time(since),
            limit=min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE),
        )
        return islice(records, limit)

    def _transcript(self, run: str, *, follow: bool) -> Iterator[TranscriptEntry]:
        offset, wait = 0, _TRANSCRIPT_POLL_SECONDS * follow
        while True:
            page: TranscriptPage = self._long_poll(run, "transcript", offset=offset, wait=wait)
            yield from page["entries"]
            offset = page["end"]
            if page["finished"] or not (page["more"] or follow):
                return

    def _long_poll(self, *segments: str, wait: float, **params: int) -> Any:
        deadline = None
        while True:
            try:
                return self._call("GET", "runs", *segments, params={"wait": wait, **params})
            except RateLimited:
                if not wait:
                    raise
                wait = 0  # Too many requests are waiting, so this one polls.
            except Unavailable:
                deadline = deadline or time.monotonic() + OUTAGE_SECONDS
                if not (wait and self._connection.has_answered) or time.monotonic() > deadline:
                    raise
                time.sleep(1)
