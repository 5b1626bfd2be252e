"""The reaper cleans up after a terminated, reset, failed or lost workflow, and after a crash.

It compares three things that should agree: the rows of open runs, their workflows in Temporal,
and this host's containers.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait

import structlog

from midwatch.model.runs.run import ACTIVE, OPEN, Attempt, Outcome, Reason, Status
from midwatch.records import attempts, hosts, runs
from midwatch.records.runs import Run
from midwatch.service.admin import setup
from midwatch.service.attempts import execution, steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import audit_log
from midwatch.service.background import isolated, logged
from midwatch.service.runs import control, lifecycle, scheduler, settlement
from midwatch.worker.workflow_states import workflow_states

_log = structlog.get_logger()

_LOST = Outcome(Status.FAILED, Reason.SANDBOX_LOST, "Temporal has lost the attempt's workflow.")
_WAITING_PER_PASS = 10  # Each costs Temporal a look-up, just when the queue keeps it busy.
_WAITING_PER_PAGE = 100
_ORPHAN_SECONDS = 30  # A sandbox that is being started belongs to nobody yet.
_STOP_SECONDS = 10


class Reaper:
    def __init__(self, host: Executor, reserved_ids: Callable[[], list[str]]) -> None:
        """`reserved_ids` lists the sandboxes that the pool and builds hold without an attempt."""
        self._host, self._ctx, self._reserved_ids = host, host.ctx, reserved_ids
        self._waiting_cursor: Run | None = None
        self._round_began = self._ctx.now()
        self._orphans: dict[str, float] = {}

    def resume(self) -> None:
        """At start: remove orphaned sandboxes, and reattach to live jobs.

        Temporal would retry their `execute`, but until then they would have no gateway.
        """
        self.remove_sandboxes(min_age=0)
        with self._ctx.db.read() as tx:
            mine = runs.active_on(tx, self._host.id)
            rows = [attempts.get(tx, run.current) for run in mine]
        for run, row in zip(mine, rows, strict=True):
            if row.started_at and "execute" not in row.steps:
                self._host.once(execution.execute, run.current)

    def end_abandoned_runs(self) -> None:
        if self._check_workflows([*self._active(), *self._some_waiting()]):
            # Temporal rarely loses only one workflow, so the other runs do not wait their turn.
            self._check_all_waiting()
            setup.prepare_temporal(self._ctx)

    def remove_sandboxes(self, min_age: float = _ORPHAN_SECONDS) -> None:
        found, reserved, now = self._host.sandboxes.ids(), self._reserved_ids(), time.monotonic()
        with self._ctx.db.read() as tx:
            owners = attempts.owning(tx, found)
            live = runs.active_on(tx, self._host.id)
        current = {run.current for run in live}
        for sandbox_id, attempt in owners.items():
            if attempt not in current:
                _log.info("removing the sandbox of an attempt that is over", run_id=attempt.run_id)
                self._discard(attempt, sandbox_id)
        orphans = set(found) - set(reserved) - owners.keys()
        self._orphans = {orphan: self._orphans.get(orphan, now) for orphan in orphans}
        for orphan, since in self._orphans.items():
            if now - since >= min_age:
                with logged(sandbox=orphan):
                    self._host.sandboxes.remove(orphan)

    def _check_workflows(self, suspects: Sequence[Run]) -> bool:
        """End each run whose workflow is closed, and replace lost ones. Says if any was lost."""
        if not suspects:
            return False
        any_lost, stopped = False, []
        states = self._ctx.temporal.call(lambda client: workflow_states(client, suspects))
        for run, state in zip(suspects, states, strict=True):
            with isolated(run_id=run.id):
                match state.result():
                    case "lost":
                        self._replace_workflow(run)
                        any_lost = True
                    case Outcome() as outcome:
                        stopped.append((self._request_stop(run, outcome), outcome))
        # Every job has been told to stop by now, so the waits for them overlap.
        for run, outcome in stopped:
            if run.status in ACTIVE:
                with isolated(run_id=run.id):
                    self._settle_stopped(run, outcome)
        return any_lost

    def _check_all_waiting(self) -> None:
        began, last = self._ctx.now(), None
        while True:
            with self._ctx.db.read() as tx:
                page = runs.waiting(tx, began, last, _WAITING_PER_PAGE)
            if not page:
                return
            self._check_workflows(page)
            last = page[-1]

    def _active(self) -> list[Run]:
        """This host's runs, and those of dead hosts. A live host checks its own."""
        since = self._ctx.now() - min(self._ctx.settings.host_grace, 6 * scheduler.HOST_HEARTBEAT)
        with self._ctx.db.read() as tx:
            others = {host.id for host in hosts.seen_since(tx, since)} - {self._host.id}
            return runs.active_except_on(tx, others)

    def _some_waiting(self) -> list[Run]:
        """A few each pass, in turn: there may be thousands, and they hold no slot."""
        if self._waiting_cursor is None:  # Newer runs wait for the next round, so each round ends.
            self._round_began = self._ctx.now()
        with self._ctx.db.read() as tx:
            waiting = runs.waiting(tx, self._round_began, self._waiting_cursor, _WAITING_PER_PASS)
        self._waiting_cursor = waiting[-1] if len(waiting) == _WAITING_PER_PASS else None
        return waiting

    def _replace_workflow(self, seen: Run) -> None:
        _log.warning("Temporal does not have the workflow of a run", run_id=seen.id)
        if seen.status in ACTIVE and seen.host_id:  # At the `commit` gate, it has nothing to lose.
            self._lose_attempt(seen)
        with self._ctx.db.write(seen.tenant_id) as tx:
            run = runs.get(tx, seen.id)
            if run.status in OPEN and run.workflow_run_id == seen.workflow_run_id:
                lifecycle.replace_workflow(self._ctx, tx, run)

    def _lose_attempt(self, run: Run) -> None:
        if run.host_id == self._host.id:
            with self._ctx.db.read() as tx:
                sandbox_id = attempts.get(tx, run.current).sandbox_id
            if sandbox_id is None:
                return  # It only has a slot so far, which the new workflow can use.
            self._discard(run.current, sandbox_id)
            wait(self._host.in_progress(run.current), _STOP_SECONDS)  # For the end of its log.
        settlement.settle(self._ctx, run.current, _LOST)

    def _request_stop(self, seen: Run, outcome: Outcome) -> Run:
        with self._ctx.db.write(seen.tenant_id) as tx:
            if (run := runs.get(tx, seen.id)).status not in OPEN:
                return run  # Its workflow ended normally, after the run was read.
            _log.warning(
                "the workflow of an open run is closed", run_id=run.id, cause=outcome.message
            )
            return control.stop(self._ctx, tx, run, audit_log.SYSTEM, outcome)

    def _settle_stopped(self, run: Run, outcome: Outcome) -> None:
        if run.host_id == self._host.id:
            # Let the job end as it would on a cancellation, so that its log and bill are complete.
            wait(self._host.in_progress(run.current), _STOP_SECONDS)
            with self._ctx.db.read() as tx:
                sandbox_id = attempts.get(tx, run.current).sandbox_id
            self._discard(run.current, sandbox_id)
        settlement.settle(self._ctx, run.current, outcome)

    def _discard(self, attempt: Attempt, sandbox_id: str | None) -> None:
        """A sandbox that dockerd cannot remove now is left for the next `remove_sandboxes`."""
        with logged(run_id=attempt.run_id):
            steps.discard(self._host, attempt, sandbox_id)
