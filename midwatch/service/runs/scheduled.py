"""Decides whether a workflow that a Temporal Schedule started stands for a due time."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal

from midwatch.model import notifications
from midwatch.model.runs.run import Outcome, Reason, Status, Trigger
from midwatch.model.schedules.cron import ON_TIME_MARGIN, Schedule
from midwatch.model.schedules.temporal_spec import is_extra_firing
from midwatch.records import retention, runs, schedules, tasks
from midwatch.records.database import Transaction
from midwatch.records.tasks import Task
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.notifications import outbox
from midwatch.service.runs import backfill_progress, lifecycle
from midwatch.service.runs.finalize import close
from midwatch.service.runs.lifecycle import NewRun

Cause = Literal["due", "manual", "backfill", "ignore"]

# Temporal starts a limited number of workflows a second, so its own firing can be this late.
_MAX_FIRING_DELAY = timedelta(minutes=10)


def classify(
    ctx: Context, tx: Transaction, task: Task, nominal: datetime, started: datetime | None
) -> Cause:
    """Why the task's Temporal Schedule fired for the time `nominal`.

    Such workflows pile up while no worker runs. Those that are too late are recorded as missed.
    """
    if nominal.second or nominal.microsecond:
        return "manual"
    if started and _is_backfill(tx, task, nominal, started - nominal):
        return "backfill" if _lacks_success(tx, task, nominal) else "ignore"
    if has_record(tx, task.tenant_id, task.name, nominal):
        return "ignore"
    due_by = _due_by(tx, task, nominal)
    if due_by is None:
        return "manual" if _was_triggered(tx, task, nominal) else "ignore"
    if due_by.is_missed(nominal, ctx.now(), tasks.spec_in_force(tx, task).catch_up):
        record_missed(ctx, tx, task.tenant_id, task.name, due_by, [nominal])
        return "ignore"
    return "due"


def run_for(tenant_id: str, task: str, due: datetime) -> NewRun:
    return NewRun(
        tenant_id, task, Trigger.SCHEDULE, audit_log.SYSTEM, due_at=due, scheduled_for=due
    )


def has_record(tx: Transaction, tenant_id: str, task: str, due: datetime) -> bool:
    """Also true if it had one, which retention has removed."""
    if runs.find(tx, tenant_id=tenant_id, task=task, due_at=due):
        return True
    removed_up_to = retention.last_due_at(tx, tenant_id)
    return removed_up_to is not None and due <= removed_up_to


def record_missed(
    ctx: Context,
    tx: Transaction,
    tenant_id: str,
    task: str,
    schedule: Schedule,
    times: Sequence[datetime],
) -> None:
    for due in times:
        run = lifecycle.create(ctx, tx, replace(run_for(tenant_id, task, due), queued_at=due))
        why = notifications.missed_run_message(schedule.local(due))
        run = close(ctx, tx, run, Outcome(Status.SKIPPED, Reason.MISSED, why))
    if times:
        title, body = notifications.missed_text(task, [schedule.local(due) for due in times])
        outbox.enqueue(
            ctx,
            tx,
            tenant_id,
            kind="missed",
            title=title,
            body=body,
            run=run,
            coalesce_key=f"missed:{task}",
        )


def _is_backfill(tx: Transaction, task: Task, nominal: datetime, late: timedelta) -> bool:
    """Temporal marks a backfill's workflows in no way, but they start long after their time."""
    if late <= ON_TIME_MARGIN:
        return False
    if has_record(tx, task.tenant_id, task.name, nominal):
        return late > _MAX_FIRING_DELAY
    if any(w.covers(nominal) for w in schedules.windows_of(tx, task.tenant_id, task.name)):
        return False  # That time still awaits its own record.
    return late > _MAX_FIRING_DELAY or _due_by(tx, task, nominal) is None


def _lacks_success(tx: Transaction, task: Task, time: datetime) -> bool:
    schedule = Schedule.of(tasks.spec_in_force(tx, task))
    if schedule is None or not schedule.is_due(time):
        return False
    graph = tasks.graph(tx, task.tenant_id)
    return bool(backfill_progress.to_start(tx, graph, task.tenant_id, task.name, time, rerun=False))


def _due_by(tx: Transaction, task: Task, nominal: datetime) -> Schedule | None:
    for window in schedules.windows_of(tx, task.tenant_id, task.name):
        if window.covers(nominal) and window.schedule.is_due(nominal):
            return window.schedule
    # After a resume in Temporal's UI there is no window yet, but the firing proves the resume.
    schedule = _temporal_schedule_at(tx, task, nominal)
    return schedule if schedule and schedule.is_due(nominal) else None


def _was_triggered(tx: Transaction, task: Task, nominal: datetime) -> bool:
    """A manual trigger on the full minute differs only in that the schedule has no such time.

    Temporal reports whole seconds, and the schedule may have been set later in that same second.
    """
    schedule = _temporal_schedule_at(tx, task, nominal + timedelta(seconds=1))
    return schedule is not None and (
        schedule.is_due(nominal) or not is_extra_firing(schedule, nominal)
    )


def _temporal_schedule_at(tx: Transaction, task: Task, moment: datetime) -> Schedule | None:
    """The schedule that Temporal had at that moment, if it is known."""
    state = schedules.state(tx, task.tenant_id, task.name)
    return state.schedule if state and state.set_at and state.set_at < moment else None
