"""The reaper mends what a termination, a reset or a crash has skipped.

It compares three things that should agree: the rows of open runs, their workflows in Temporal,
and this host's containers.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress

import structlog
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.errors import Fenced
from midwatch.model.runs.run import ACTIVE, Outcome, Reason, Status
from midwatch.records import attempts, hosts, runs
from midwatch.records.runs import Run
from midwatch.service.attempts import execution, steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import audit_log
from midwatch.service.runs import control, scheduler, settlement

_log = structlog.get_logger()

_TERMINATED = Outcome(
    Status.FAILED,
    Reason.TERMINATED,
    "Its workflow was terminated or reset in Temporal; start a new run.",
)
_WAITING_PER_PASS = 10  # Each costs Temporal a look-up, just when the queue keeps it busy.
_STRAY_SECONDS = 30  # A sandbox that is being started belongs to nobody yet.
_STOP_SECONDS = 10
_column = runs.runs.c


class Reaper:
    def __init__(self, host: Executor, spare_ids: Callable[[], list[str]]) -> None:
        self._host, self._ctx, self._spare_ids = host, host.ctx, spare_ids
        self._waiting_cursor: Run | None = None
        self._round_began = self._ctx.now()
        self._strays: dict[str, float] = {}

    def resume(self) -> None:
        """At start, before any sandbox is made: drop the strays, and rejoin the live jobs.

        Temporal would send their `execute` again, but not before they had missed their gateway.
        """
        self.remove_sandboxes(patience=0)
        with self._ctx.db.read() as tx:
            mine = runs.where(tx, _column.status.in_(ACTIVE), _column.host_id == self._host.id)
            rows = [attempts.get(tx, run.current) for run in mine]
        for run, row in zip(mine, rows, strict=True):
            if row.started_at and "execute" not in row.steps:
                self._host.once(execution.execute, run.current)

    def end_abandoned_runs(self) -> None:
        if suspects := [*self._active(), *self._some_waiting()]:
            gone = self._ctx.temporal.call(lambda client: _without_workflow(client, suspects))
            stopped = [self._stop(run) for run in gone]
            for run in filter(lambda run: run.status in ACTIVE, stopped):
                self._settle(run)
            if gone:
                scheduler.follow_up(self._ctx)

    def remove_sandboxes(self, patience: float = _STRAY_SECONDS) -> None:
        found, spare, now = self._host.sandboxes.ids(), self._spare_ids(), time.monotonic()
        with self._ctx.db.read() as tx:
            owners = attempts.owning(tx, found)
            live = runs.where(tx, _column.status.in_(ACTIVE), _column.host_id == self._host.id)
        current = {run.current for run in live}
        for sandbox_id, attempt in owners.items():
            if attempt not in current:
                _log.info("removing the sandbox of an attempt that is over", run_id=attempt.run_id)
                with suppress(Fenced):
                    steps.discard(self._host, attempt, sandbox_id)
        strays = set(found) - set(spare) - owners.keys()
        self._strays = {stray: self._strays.get(stray, now) for stray in strays}
        for stray, since in self._strays.items():
            if now - since >= patience:
                self._host.sandboxes.remove(stray)

    def _active(self) -> list[Run]:
        """This host's runs, and those of dead hosts. A live host sees to its own."""
        since = self._ctx.now() - min(self._ctx.settings.host_grace, 6 * scheduler.HOST_HEARTBEAT)
        with self._ctx.db.read() as tx:
            others = {host.id for host in hosts.seen_since(tx, since)} - {self._host.id}
            return runs.where(tx, _column.status.in_(ACTIVE), _column.host_id.not_in(others))

    def _some_waiting(self) -> list[Run]:
        """A few each pass, in turn: there may be thousands, and they hold no slot."""
        if self._waiting_cursor is None:  # Newcomers wait for the next round, so that each ends.
            self._round_began = self._ctx.now()
        with self._ctx.db.read() as tx:
            waiting = runs.waiting(tx, self._round_began, self._waiting_cursor, _WAITING_PER_PASS)
        self._waiting_cursor = waiting[-1] if len(waiting) == _WAITING_PER_PASS else None
        return waiting

    def _stop(self, seen: Run) -> Run:
        with self._ctx.db.write(seen.tenant_id) as tx:
            return control.stop(self._ctx, tx, runs.get(tx, seen.id), audit_log.SYSTEM, _TERMINATED)

    def _settle(self, run: Run) -> None:
        _log.info("ending a run whose workflow is gone", run_id=run.id)
        if run.host_id == self._host.id:
            # Let the job end as it would on a cancellation, so that its log and its bill are whole.
            wait(self._host.under_way(run.current), _STOP_SECONDS)
            with self._ctx.db.read() as tx:
                sandbox_id = attempts.get(tx, run.current).sandbox_id
            steps.discard(self._host, run.current, sandbox_id)
        settlement.settle(self._ctx, run.current, _TERMINATED)


async def _without_workflow(client: Client, suspects: Sequence[Run]) -> list[Run]:
    async def is_gone(run: Run) -> bool:
        handle = client.get_workflow_handle(run.workflow_id or run.id, run_id=run.workflow_run_id)
        try:
            return (await handle.describe()).status is not WorkflowExecutionStatus.RUNNING
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return True

    answers = await asyncio.gather(*map(is_gone, suspects))
    return [run for run, gone in zip(suspects, answers, strict=True) if gone]
