"""Runs. One row is a run's record, its claim to a slot, and the fence for its attempts.

Only `service.runs.lifecycle` calls `insert`, `start_next_attempt` and the updates.
"""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from midwatch.model.errors import Fenced, NotFound
from midwatch.model.runs.placement import Waiter
from midwatch.model.runs.run import (
    ACTIVE,
    OPEN,
    Attempt,
    Delivery,
    Outcome,
    Reason,
    Restriction,
    RunFiles,
    Status,
    Trigger,
)
from midwatch.model.runs.tries import Shell, TryOptions
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import Money, OutcomeJson, Time, metadata, tenant_column

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    tenant_column(),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("workspace", sa.Text, nullable=False),
    sa.Column("trigger", sa.Text, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("params", sa.JSON, nullable=False, default={}),
    # Idempotency keys: a repeated request or due time finds the first run.
    sa.Column("request_key", sa.Text),
    sa.Column("due_at", Time),
    # Its place in a pipeline run.
    sa.Column("pipeline", sa.Text),
    sa.Column("superseded", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("logical_time", Time),
    sa.Column("logical_date", sa.Text),
    sa.Column("waits_turn", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("backfill", sa.Text),
    sa.Column("has_event", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("causes", sa.JSON(none_as_null=True)),
    # The one workflow execution that may act for this run.
    sa.Column("workflow_id", sa.Text, index=True),
    sa.Column("workflow_run_id", sa.Text),
    # Fixed at admission.
    sa.Column("digest", sa.Text),
    sa.Column("pending_digest", sa.Text),
    sa.Column("tier", sa.Text),
    sa.Column("image", sa.Text),
    sa.Column("memory", sa.BigInteger),
    sa.Column("base_version", sa.Integer),
    # Its state.
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("host_id", sa.Text),
    sa.Column("attempt", sa.Integer, nullable=False, default=0),
    sa.Column("wants_slot", sa.Boolean, nullable=False, default=False),
    sa.Column("behind", sa.Text, index=True),
    sa.Column("awaited_build", sa.Text),
    sa.Column("wake_at", Time, index=True),
    sa.Column("stop", OutcomeJson),
    sa.Column("paused_at", Time),
    sa.Column("restrictions", sa.JSON, nullable=False, default={}),
    sa.Column("scheduled_for", Time),
    sa.Column("queued_at", Time, nullable=False),
    sa.Column("admitted_at", Time),
    sa.Column("started_at", Time),
    sa.Column("finished_at", Time),
    # Its results.
    sa.Column("reason", sa.Text),
    sa.Column("message", sa.Text),
    sa.Column("exit_code", sa.Integer),
    sa.Column("image_id", sa.Text),
    sa.Column("dependencies_digest", sa.Text),
    sa.Column("version", sa.Integer),
    sa.Column("files", sa.JSON),
    sa.Column("warnings", sa.JSON, nullable=False, default=[]),
    sa.Column("sandbox_ms", sa.BigInteger, nullable=False, default=0),
    sa.Column("egress_allowed", sa.BigInteger, nullable=False, default=0),
    sa.Column("egress_denied", sa.BigInteger, nullable=False, default=0),
    sa.Column("egress_bytes", sa.BigInteger, nullable=False, default=0),
    sa.Column("input_tokens", sa.BigInteger, nullable=False, default=0),
    sa.Column("output_tokens", sa.BigInteger, nullable=False, default=0),
    sa.Column("model_cost", Money, nullable=False, default=0),
    sa.Column("shared_model_cost", Money, nullable=False, default=0),
    sa.Column("deliveries", sa.JSON),
    sa.Column("try_options", sa.JSON),
    sa.UniqueConstraint("tenant_id", "request_key"),
    sa.UniqueConstraint("tenant_id", "task", "due_at"),
    sa.Index(None, "status", "tenant_id", "queued_at"),
    sa.Index(None, "status", "tenant_id", "task", "queued_at"),
    sa.Index(None, "status", "wants_slot", "tenant_id", "queued_at"),
    sa.Index(None, "tenant_id", "finished_at"),
    sa.Index(None, "tenant_id", "queued_at"),
    sa.Index(None, "tenant_id", "task", "queued_at"),
    sa.Index(None, "tenant_id", "task", "logical_time"),
    sa.Index(None, "pipeline", "task"),
    sa.Index(None, "backfill", "status"),
)

NOT_A_TRY = runs.c.trigger != Trigger.TRY

_RUNS = sa.select(runs)
_OPEN = _RUNS.where(runs.c.status.in_(OPEN))
_ACTIVE = _RUNS.where(runs.c.status.in_(ACTIVE))
_ADMITTED = _OPEN.where(runs.c.admitted_at.is_not(None), NOT_A_TRY)
_ID_LETTERS = "0123456789abcdefghjkmnpqrstvwxyz"


@dataclass(frozen=True)
class Run:
    id: str
    tenant_id: str
    task: str
    workspace: str
    trigger: Trigger
    actor: str
    params: dict[str, str]
    request_key: str | None
    due_at: datetime | None
    pipeline: str  # The id of the first run of its pipeline run.
    superseded: bool  # Its task has a newer run in that pipeline run.
    logical_time: datetime | None  # The time that it stands for.
    logical_date: str | None
    waits_turn: bool  # `overlap` may not skip it or its followers: no other run does its work.
    backfill: str | None
    has_event: bool
    causes: list[str] | None  # The file-triggered tasks whose runs led to this one.
    workflow_id: str | None
    workflow_run_id: str | None
    digest: str | None
    pending_digest: str | None
    tier: str | None
    image: str | None
    memory: int | None
    base_version: int | None  # The version to start from, where that is not the head.
    status: Status
    host_id: str | None  # An active run has none once it has reached the `commit` gate.
    attempt: int
    wants_slot: bool  # Admitted, and neither waiting for its time nor backing off.
    behind: str | None  # An earlier run of the task, which must end first.
    awaited_build: str | None  # The build of its dependencies, which must end first.
    wake_at: datetime | None  # Set while its workflow is due to be started or signalled.
    stop: Outcome | None  # Set once a stop was requested: the outcome that it will end with.
    paused_at: datetime | None
    restrictions: Restriction
    scheduled_for: datetime | None
    queued_at: datetime
    admitted_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    reason: Reason | None
    message: str | None
    exit_code: int | None
    image_id: str | None
    dependencies_digest: str | None
    version: int | None
    files: RunFiles | None
    warnings: list[str]
    sandbox_ms: int
    egress_allowed: int
    egress_denied: int
    egress_bytes: int
    input_tokens: int
    output_tokens: int
    model_cost: Decimal
    shared_model_cost: Decimal
    deliveries: list[Delivery] | None
    try_options: TryOptions | None

    @property
    def is_try(self) -> bool:
        return self.trigger is Trigger.TRY

    @property
    def learns(self) -> bool:
        return bool(self.try_options and self.try_options["learn"])

    @property
    def shell(self) -> Shell | None:
        return self.try_options["shell"] if self.try_options else None

    @property
    def current(self) -> Attempt:
        return Attempt(self.tenant_id, self.id, self.attempt)

    @property
    def is_for_other_time(self) -> bool:
        """It stands for a time that someone chose, and not for the schedule's present one."""
        return self.waits_turn and self.logical_time is not None


def new_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(12))


def insert(tx: Transaction, **values: Any) -> Run:
    return _run(tx.execute(sa.insert(runs).returning(runs), {"id": new_id(), **values}).one())


def update(tx: Transaction, run_id: str, **values: Any) -> Run:
    return _run(statements.update(tx, runs, values, id=run_id))


def start_next_attempt(tx: Transaction, waiter: Waiter, **values: Any) -> Run | None:
    """Update the run and count one more attempt, unless it has changed since it was chosen.

    On PostgreSQL, a transaction of its tenant may have ended or resized the run meanwhile.
    """
    unchanged = {"status": Status.QUEUED, "image": waiter.image, "memory": waiter.memory}
    change = sa.update(runs).filter_by(id=waiter.run_id, wants_slot=True, **unchanged)
    row = tx.execute(change.values(attempt=runs.c.attempt + 1, **values).returning(runs)).first()
    return _run(row) if row else None


def resize_queued(
    tx: Transaction, tenant_id: str, task: str, image: str, memory: int, now: datetime
) -> None:
    """Each changed run is woken, so that `admit` refuses it if no host suits it now."""
    queued = sa.update(runs).filter_by(status=Status.QUEUED, tenant_id=tenant_id, task=task)
    changed = queued.where(runs.c.wants_slot, (runs.c.image != image) | (runs.c.memory != memory))
    tx.execute(changed.where(NOT_A_TRY).values(image=image, memory=memory, wake_at=now))


def update_queued(tx: Transaction, tenant_id: str, task: str | None, **values: Any) -> list[str]:
    """Update the queued runs of one task or all that have no `stop`, and return their ids."""
    queued = sa.update(runs).filter_by(status=Status.QUEUED, tenant_id=tenant_id, stop=None)
    queued = queued.filter_by(task=task) if task else queued
    return list(tx.scalars(queued.values(values).returning(runs.c.id)))


def clear_wake(tx: Transaction, run: Run) -> None:
    """Mark the run's signal as sent, unless a newer one has been requested."""
    tx.execute(sa.update(runs).filter_by(id=run.id, wake_at=run.wake_at).values(wake_at=None))


def add_warnings(tx: Transaction, run: Run, warnings: list[str]) -> Run:
    return update(tx, run.id, warnings=run.warnings + warnings) if warnings else run


def warn_once(tx: Transaction, run: Run, warning: str) -> bool:
    """Add the warning unless the run has it. Returns whether it was new."""
    if is_new := warning not in run.warnings:
        add_warnings(tx, run, [warning])
    return is_new


def add(tx: Transaction, run_id: str, **amounts: int | Decimal) -> Run:
    """Raise some of the run's counters."""
    raised = {name: runs.c[name] + by for name, by in amounts.items()}
    change = sa.update(runs).where(runs.c.id == run_id).values(raised)
    return _run(tx.execute(change.returning(runs)).one())


def get(tx: Transaction, run_id: str) -> Run:
    run = find(tx, id=run_id)
    if run is None:
        raise Fenced(f"Run {run_id} was removed with its tenant; nothing more can be done for it.")
    return run


def find(tx: Transaction, **equal: Any) -> Run | None:
    row = statements.first(tx, _RUNS, **equal)
    return _run(row) if row else None


def named(tx: Transaction, tenant_id: str, run_id: str) -> Run:
    """The run that a user asked for by its id."""
    run = find(tx, tenant_id=tenant_id, id=run_id) if run_id.isalnum() else None
    if run is None:
        raise NotFound(
            f"There is no run {run_id[:40]!r}, or it is older than the tier's keep_runs; "
            "`midwatch runs` lists them."
        )
    return run


def where(
    tx: Transaction,
    *conditions: sa.ColumnElement[bool],
    limit: int | None = None,
    newest_first: bool = False,
) -> list[Run]:
    order = [c.desc() if newest_first else c.asc() for c in (runs.c.queued_at, runs.c.id)]
    query = _RUNS.where(*conditions).order_by(*order).limit(limit)
    return [_run(row) for row in tx.execute(query)]


def page(
    tx: Transaction,
    tenant_id: str,
    *,
    task: str | None,
    status: Status | None,
    since: datetime | None,
    after: Run | None,
    limit: int,
    backfill: str | None = None,
    tries: bool = True,
) -> list[Run]:
    """The tenant's runs, newest first."""
    conditions = [runs.c.tenant_id == tenant_id]
    if not tries:
        conditions.append(NOT_A_TRY)
    if backfill is not None:
        conditions.append(runs.c.backfill == backfill)
    if task is not None:
        conditions.append(runs.c.task == task)
    if status is not None:
        conditions.append(runs.c.status == status)
    if since is not None:
        conditions.append(runs.c.queued_at >= since)
    if after is not None:
        conditions.append(runs.c.queued_at <= after.queued_at)
        conditions.append((runs.c.queued_at < after.queued_at) | (runs.c.id < after.id))
    return where(tx, *conditions, limit=limit, newest_first=True)


def matching(tx: Transaction, **equal: Any) -> list[Run]:
    return _oldest_first(statements.select(tx, _RUNS, **equal))


def with_ids(tx: Transaction, run_ids: Collection[str]) -> list[Run]:
    return where(tx, runs.c.id.in_(run_ids))


def active_of(tx: Transaction, tenant_id: str) -> list[Run]:
    return _oldest_first(statements.select(tx, _ACTIVE, tenant_id=tenant_id))


def active_on(tx: Transaction, host_id: str) -> list[Run]:
    return where(tx, runs.c.status.in_(ACTIVE), runs.c.host_id == host_id)


def active_except_on(tx: Transaction, host_ids: Collection[str]) -> list[Run]:
    elsewhere = runs.c.host_id.is_(None) | runs.c.host_id.not_in(host_ids)
    return where(tx, runs.c.status.in_(ACTIVE), elsewhere)


def due_to_wake(tx: Transaction, now: datetime, limit: int) -> list[str]:
    query = sa.select(runs.c.id).where(runs.c.wake_at <= now)
    return list(tx.scalars(query.order_by(runs.c.wake_at).limit(limit)))


def of_workflow(tx: Transaction, workflow_id: str) -> list[Run]:
    """Takes no task as a filter, which could make the planner scan all of that task's runs."""
    return [_run(row) for row in statements.select(tx, _RUNS, workflow_id=workflow_id)]


def open_of(tx: Transaction, tenant_id: str, **equal: Any) -> list[Run]:
    """The tenant's runs that are not over."""
    return _oldest_first(statements.select(tx, _OPEN, tenant_id=tenant_id, **equal))


def waiting(tx: Transaction, until: datetime, after: Run | None, limit: int) -> list[Run]:
    """Runs that were queued by then and have no pending signal, tenant by tenant."""
    order = runs.c["tenant_id", "queued_at", "id"]
    query = _RUNS.filter_by(status=Status.QUEUED, wake_at=None).where(runs.c.queued_at <= until)
    if after:
        query = query.where(sa.tuple_(*order) > (after.tenant_id, after.queued_at, after.id))
    return [_run(row) for row in tx.execute(query.order_by(*order).limit(limit))]


def admitted_of_task(tx: Transaction, run: Run) -> list[Run]:
    """The other runs of the same task that were admitted and are not over, except tries."""
    found = statements.select(tx, _ADMITTED, tenant_id=run.tenant_id, task=run.task)
    return _oldest_first(row for row in found if row.id != run.id)


def overlapping(tx: Transaction, run: Run) -> list[Run]:
    """The runs that count for `overlap`. One for another time counts only if this run waits."""
    others = admitted_of_task(tx, run)
    return [other for other in others if run.waits_turn or not other.is_for_other_time]


def fence(tx: Transaction, attempt: Attempt) -> Run:
    """The run, if this attempt is still its current one. Call it in the transaction that writes.

    This is what stops a host that was only presumed dead, and a workflow that was reset.
    """
    run = get(tx, attempt.run_id)
    if run.status not in ACTIVE or run.attempt != attempt.number:
        raise Fenced(f"Attempt {attempt.number} of run {attempt.run_id} is over; start a new run.")
    return run


def _oldest_first(rows: Iterable[statements.Row]) -> list[Run]:
    """Sorted here, because ORDER BY makes the planner scan the tenant's whole history by index."""
    return sorted(map(_run, rows), key=lambda run: (run.queued_at, run.id))


def _run(row: statements.Row) -> Run:
    values = row._asdict()
    values["status"] = Status(row.status)
    values["trigger"] = Trigger(row.trigger)
    values["reason"] = row.reason and Reason(row.reason)
    return Run(**values)
