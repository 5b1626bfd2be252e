"""Keeping each task's alarm in step with its records, and pausing it.

A transaction that changes a task also marks its alarm as out of step. Temporal is told after the
commit, and by the sweep if that fails or never happens.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import islice

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict, Unavailable
from midwatch.model.schedules.cron import Schedule
from midwatch.model.schedules.upcoming import Upcoming
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_time
from midwatch.records import schedules, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.schedules import ScheduleState, states, windows
from midwatch.records.tasks import Task
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.schedules import temporal_schedules

_log = structlog.get_logger()

_AT_ONCE = 16


def spec_in_force(tx: Transaction, task: Task) -> TaskSpec:
    """The revision that says when the task is due and whom to tell.

    With no approval it is the newest, so that each due time leaves a refusal and not a silence.
    """
    return tasks.revision(tx, task.tenant_id, task.approved_digest or task.digest).spec


def mark(tx: Transaction, tenant_id: str, task_name: str, now: datetime) -> None:
    """Follow a task that this transaction has changed, approved, revoked or removed."""
    task = tasks.find(tx, tenant_id, task_name)
    schedule = Schedule.of(spec_in_force(tx, task)) if task else None
    alarm = schedules.state(tx, tenant_id, task_name)
    if schedule == (alarm and alarm.schedule):
        return
    if alarm is None:
        schedules.add_state(tx, tenant_id, task_name)
    schedules.update_state(
        tx,
        tenant_id,
        task_name,
        expression=schedule and schedule.expression,
        timezone=schedule and schedule.timezone,
        set_at=None,
    )
    schedules.end_window(tx, tenant_id, task_name, now)
    if schedule is None:
        schedules.update_state(tx, tenant_id, task_name, paused=False, pause_unsent=True)
    elif not (alarm and alarm.paused):
        schedules.begin_window(tx, tenant_id, task_name, schedule, now)


def reconcile(ctx: Context, tenant_id: str) -> None:
    """Bring the tenant's marked alarms in step. What Temporal does not take stays marked."""
    with ctx.db.read() as tx:
        marked = schedules.states_where(
            tx, states.c.tenant_id == tenant_id, states.c.set_at.is_(None)
        )
    left = still_marked(ctx, marked)
    try:
        while some := list(islice(left, _AT_ONCE)):
            push_to_temporal(ctx, tenant_id, some)
    except (Unavailable, RPCError) as error:
        _log.warning("alarms left to the sweep", tenant_id=tenant_id, error=str(error))


def still_marked(ctx: Context, marked: Iterable[ScheduleState]) -> Iterator[ScheduleState]:
    """Each as it is when its turn comes, unless another process has set it by then."""
    for seen in marked:
        with ctx.db.read() as tx:
            alarm = schedules.state(tx, seen.tenant_id, seen.task)
        if alarm and alarm.set_at is None:
            yield alarm


def push_to_temporal(ctx: Context, tenant_id: str, some: Sequence[ScheduleState]) -> None:
    """Send them side by side. Those that Temporal took are noted, even if this then raises."""
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, tenant_id).name
    taken: list[tuple[ScheduleState, bool]] = []

    async def send(client: Client, alarm: ScheduleState) -> None:
        taken.append((alarm, await _send(client, tenant, alarm, ctx.now())))

    try:
        ctx.temporal.call(lambda client: _all_of(send(client, alarm) for alarm in some))
    finally:
        with ctx.db.write(tenant_id) as tx:
            for alarm, paused in taken:
                _note_sent(ctx, tx, alarm, paused)


def _note_sent(ctx: Context, tx: Transaction, sent: ScheduleState, paused: bool) -> None:
    current = schedules.state(tx, sent.tenant_id, sent.task)
    if current is None:
        return
    if (current.schedule, current.paused) != (sent.schedule, sent.paused):
        # What was sent is stale, and may have overtaken what is not.
        unsent = current.pause_unsent or current.paused != paused
        schedules.update_state(tx, sent.tenant_id, sent.task, set_at=None, pause_unsent=unsent)
    elif current.schedule is None:
        schedules.remove_state(tx, sent.tenant_id, sent.task)
    else:
        schedules.update_state(tx, sent.tenant_id, sent.task, set_at=ctx.now(), pause_unsent=False)
        follow_pause(ctx, tx, current, paused)


def follow_pause(ctx: Context, tx: Transaction, alarm: ScheduleState, paused: bool) -> None:
    """Take over a pause or a resume that was made in Temporal."""
    if paused == alarm.paused or alarm.schedule is None:
        return
    schedules.update_state(tx, alarm.tenant_id, alarm.task, paused=paused)
    if paused:
        # Temporal does not say since when, so each time that did not ring counts as paused.
        schedules.drop_window(tx, alarm.tenant_id, alarm.task)
    else:
        schedules.begin_window(tx, alarm.tenant_id, alarm.task, alarm.schedule, ctx.now())
    audit_log.record(ctx, tx, alarm.tenant_id, "temporal", _kind(paused), {"task": alarm.task})


def set_paused(ctx: Context, caller: Caller, tenant_name: str, name: str, paused: bool) -> Upcoming:
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.write(tenant.id) as tx:
        now, task = ctx.now(), tasks.named(tx, tenant.id, name)
        alarm = schedules.state(tx, tenant.id, name)
        if alarm is None or alarm.schedule is None:
            raise Conflict(
                f"The task {name} has no schedule in force; give it one, and approve that."
            )
        # Sent even if nothing changes here, as Temporal's UI may have changed it there.
        schedules.update_state(tx, tenant.id, name, paused=paused, pause_unsent=True, set_at=None)
        if paused:
            schedules.end_window(tx, tenant.id, name, now)
        elif alarm.paused:
            schedules.begin_window(tx, tenant.id, name, alarm.schedule, now)
        audit_log.record(ctx, tx, tenant.id, caller.actor, _kind(paused), {"task": name})
        shown = upcoming(tx, task, now)
    reconcile(ctx, tenant.id)
    return shown


def upcoming(tx: Transaction, task: Task, now: datetime) -> Upcoming:
    alarm = schedules.state(tx, task.tenant_id, task.name)
    schedule = alarm.schedule if alarm else None
    paused = bool(alarm and alarm.paused)
    due = schedule.next_after(now) if schedule and not paused else None
    return {
        "schedule": spec_in_force(tx, task).schedule if schedule else None,
        "timezone": schedule.timezone if schedule else None,
        "in_words": schedule.in_words if schedule else None,
        "next_run": format_time(due) if due else None,
        "next_run_local": schedule.local(due) if schedule and due else None,
        "paused": paused,
    }


def due_soon(ctx: Context, within: timedelta) -> list[tuple[str, TaskSpec]]:
    """The tenant's id and the spec of each approved task that is about to be due."""
    now = ctx.now()
    with ctx.db.read() as tx:
        near = schedules.windows_where(
            tx, windows.c.cursor <= now + within, windows.c.until.is_(None)
        )
        found = [
            tasks.find(tx, span.tenant_id, span.task)
            for span in near
            if span.schedule.next_after(now) <= now + within
        ]
        return [(t.tenant_id, spec_in_force(tx, t)) for t in found if t and t.approved_digest]


async def _all_of(requests: Iterable[Awaitable[None]]) -> None:
    """Raises only once all have ended: one that was left under way could overtake the next try."""
    for error in filter(None, await asyncio.gather(*requests, return_exceptions=True)):
        raise error


async def _send(client: Client, tenant: str, alarm: ScheduleState, now: datetime) -> bool:
    if alarm.schedule is None:
        await temporal_schedules.delete(client, temporal_schedules.schedule_id(tenant, alarm.task))
        return False
    return await temporal_schedules.put(
        client,
        tenant,
        alarm.task,
        alarm.schedule,
        now,
        paused=alarm.paused,
        overrule=alarm.pause_unsent,
    )


def _kind(paused: bool) -> str:
    return "schedule.paused" if paused else "schedule.resumed"
