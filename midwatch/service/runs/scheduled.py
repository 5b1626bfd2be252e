"""What a ring of a task's alarm means."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from midwatch.model import notifications as wording
from midwatch.model.access import Tenant
from midwatch.model.runs.run import Outcome, Reason, Status, Trigger
from midwatch.model.schedules.cron import Schedule
from midwatch.model.schedules.temporal_spec import is_spare
from midwatch.records import runs, schedules, tasks
from midwatch.records.database import Transaction
from midwatch.records.tasks import Task
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs.finalize import close
from midwatch.service.schedules.schedule_state import spec_in_force

Ring = Literal["due", "manual", "ignore"]


def ring(
    ctx: Context, tx: Transaction, tenant: Tenant, task: Task, nominal: datetime, now: datetime
) -> Ring:
    """Judge a workflow that the task's alarm started for the time `nominal`.

    Rings pile up while no worker runs. Those that come too late are recorded as missed here.
    """
    if nominal.second or nominal.microsecond:
        return "manual"
    if has_record(tx, tenant.id, task.name, nominal):
        return "due"
    due_by = _due_by(tx, task, nominal)
    if due_by is None:
        return "manual" if _was_triggered(tx, task, nominal) else "ignore"
    if due_by.is_missed(nominal, now, spec_in_force(tx, task).catch_up):
        record_missed(ctx, tx, tenant.id, task.name, due_by, [nominal])
        return "ignore"
    return "due"


def has_record(tx: Transaction, tenant_id: str, task: str, due: datetime) -> bool:
    return runs.find(tx, tenant_id=tenant_id, task=task, due_at=due) is not None


def record_missed(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    task: str,
    schedule: Schedule,
    times: Sequence[datetime],
) -> None:
    known = tasks.find(tx, tenant_id, task)  # It may have been removed since.
    workspace = spec_in_force(tx, known).workspace if known else ""
    for due in times:
        run = runs.insert(
            tx,
            tenant_id=tenant_id,
            task=task,
            workspace=workspace,
            digest=known and known.approved_digest,
            pending_digest=known and known.pending_digest,
            trigger=Trigger.SCHEDULE,
            actor=audit_log.SYSTEM,
            due_at=due,
            scheduled_for=due,
            queued_at=due,
            status=Status.QUEUED,
        )
        why = wording.why_missed(schedule.local(due))
        run = close(ctx, tx, run, Outcome(Status.SKIPPED, Reason.MISSED, why))
    if times:
        title, body = wording.missed(task, [schedule.local(due) for due in times])
        outbox.post(
            ctx,
            tx,
            tenant_id,
            kind="missed",
            title=title,
            body=body,
            run=run,
            fold=f"missed:{task}",
        )


def _due_by(tx: Transaction, task: Task, nominal: datetime) -> Schedule | None:
    for span in schedules.windows_of(tx, task.tenant_id, task.name):
        if span.covers(nominal) and span.schedule.is_due(nominal):
            return span.schedule
    # No span knows yet of a resume in Temporal's UI; that the alarm rang is the proof.
    schedule = _set_to(tx, task, nominal)
    return schedule if schedule and schedule.is_due(nominal) else None


def _was_triggered(tx: Transaction, task: Task, nominal: datetime) -> bool:
    """A trigger on the full minute looks like any ring, but for the alarm's not being set to it.

    Temporal tells only its second, and the alarm may have been set within that, too late to ring.
    """
    schedule = _set_to(tx, task, nominal + timedelta(seconds=1))
    return schedule is not None and (schedule.is_due(nominal) or not is_spare(schedule, nominal))


def _set_to(tx: Transaction, task: Task, moment: datetime) -> Schedule | None:
    """The schedule that Temporal had at that moment, if it is known."""
    alarm = schedules.state(tx, task.tenant_id, task.name)
    return alarm.schedule if alarm and alarm.set_at and alarm.set_at < moment else None
