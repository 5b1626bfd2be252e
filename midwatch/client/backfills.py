"""`client.backfills`."""

import time
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, cast

from midwatch.client.connection import Namespace
from midwatch.client.runs import OUTAGE_SECONDS
from midwatch.model.errors import Unavailable
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.model.pipelines.views import BackfillPlan, BackfillStatus, BackfillView
from midwatch.model.runs.run import Record

_POLL_SECONDS = 0.5


class Backfills(Namespace):
    def start(
        self,
        task: str,
        first: date | str,
        last: date | str,
        *,
        parallel: int = 1,
        rerun: bool = False,
        params: Mapping[str, str] | None = None,
    ) -> BackfillView:
        """Run each due time of those days that has no success. Both days are included."""
        body = _request(task, first, last, rerun, params) | {"parallel": parallel}
        return cast(BackfillView, self._call("POST", "backfills", json=body))

    def plan(
        self,
        task: str,
        first: date | str,
        last: date | str,
        *,
        rerun: bool = False,
        params: Mapping[str, str] | None = None,
    ) -> BackfillPlan:
        body = _request(task, first, last, rerun, params)
        return cast(BackfillPlan, self._call("POST", "backfills", "plan", json=body))

    def get(self, backfill: str) -> BackfillView:
        return cast(BackfillView, self._call("GET", "backfills", backfill))

    def progress(self, backfill: str) -> Iterator[BackfillView]:
        """Its state twice a second, until it is over. This outlasts a restart of the server."""
        answered = time.monotonic()
        while True:
            try:
                state, answered = self.get(backfill), time.monotonic()
            except Unavailable:
                if time.monotonic() > answered + OUTAGE_SECONDS:
                    raise
            else:
                yield state
                if state["status"] != BackfillStatus.RUNNING and not state["running"]:
                    return
            time.sleep(_POLL_SECONDS)

    def wait(self, backfill: str) -> list[Record]:
        """The records of its task once it is over, in the order of their due times."""
        *_, last = self.progress(backfill)
        found = self._pages("runs", task=last["task"], backfill=backfill, limit=MAX_PAGE_SIZE)
        return sorted(found, key=lambda record: record["scheduled_for"])

    def cancel(self, backfill: str) -> BackfillView:
        return cast(BackfillView, self._call("POST", "backfills", backfill, "cancel"))

    def list(self, task: str) -> list[BackfillView]:
        """Newest first."""
        return [*self._pages("tasks", task, "backfills")]


def _request(
    task: str, first: date | str, last: date | str, rerun: bool, params: Mapping[str, str] | None
) -> dict[str, Any]:
    days = {"first": str(first), "last": str(last)}
    return {"task": task, **days, "rerun": rerun, "params": dict(params or {})}
