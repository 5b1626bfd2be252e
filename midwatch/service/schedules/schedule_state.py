"""Keeping each task's Temporal Schedule in step with the database, and pausing it.

A transaction that changes a task marks its schedule as unsent. It is sent to Temporal after the
commit or, if that fails, by a periodic job.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice

from temporalio.client import Client

from midwatch.model.access import Caller, Right
from midwatch.model.errors import Conflict
from midwatch.model.schedules.cron import Schedule
from midwatch.model.schedules.upcoming import Upcoming
from midwatch.model.units import format_time
from midwatch.records import schedules, tasks, tenants
from midwatch.records.database import Transaction, after_commit
from midwatch.records.schedules import ScheduleState
from midwatch.records.tasks import Task
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.schedules import temporal_schedules

_AT_ONCE = 16


def set_schedules(
    ctx: Context, tx: Transaction, tenant_id: str, wanted: Mapping[str, Schedule | None]
) -> None:
    """Give tasks the schedules of their revisions in force. A removed task's is None."""
    known, now, changed = schedules.states_of(tx, tenant_id, wanted), ctx.now(), []
    for task, schedule in wanted.items():
        blank = ScheduleState(tenant_id, task, None, paused=False, pause_unsent=True, set_at=None)
        old = known.get(task, blank)
        if schedule != old.schedule:
            changed.append(replace(old, schedule=schedule, set_at=None) if schedule else blank)
    if changed:
        schedules.put_states(tx, changed)
        schedules.end_windows(tx, tenant_id, (s.task for s in changed if s.task in known), now)
        active = {s.task: s.schedule for s in changed if s.schedule and not s.paused}
        schedules.begin_windows(tx, tenant_id, active, now)
        after_commit(tx, send_unsent, ctx, tenant_id)


def send_unsent(ctx: Context, tenant_id: str) -> None:
    """Send the tenant's unsent schedules. One that Temporal does not accept stays unsent."""
    with ctx.db.read() as tx:
        unsent = still_unsent(ctx, schedules.unsent_states(tx, tenant_id))
    while batch := list(islice(unsent, _AT_ONCE)):
        push_to_temporal(ctx, tenant_id, batch)


def still_unsent(ctx: Context, unsent: Iterable[ScheduleState]) -> Iterator[ScheduleState]:
    """Reads each again just before it is used, and skips it if another process has sent it."""
    for seen in unsent:
        with ctx.db.read() as tx:
            state = schedules.state(tx, seen.tenant_id, seen.task)
        if state and state.set_at is None:
            yield state


def push_to_temporal(ctx: Context, tenant_id: str, batch: Sequence[ScheduleState]) -> None:
    """Send them concurrently. Those that Temporal accepted are marked sent, even if this raises."""
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, tenant_id).name
    accepted: list[tuple[ScheduleState, bool]] = []

    async def send(client: Client, state: ScheduleState) -> None:
        accepted.append((state, await _send(client, tenant, state, ctx.now())))

    try:
        ctx.temporal.call(lambda client: _all_of(send(client, state) for state in batch))
    finally:
        with ctx.db.write(tenant_id) as tx:
            for state, paused in accepted:
                _note_sent(ctx, tx, state, paused)


def _note_sent(ctx: Context, tx: Transaction, sent: ScheduleState, paused: bool) -> None:
    current = schedules.state(tx, sent.tenant_id, sent.task)
    if current is None:
        return
    if (current.schedule, current.paused) != (sent.schedule, sent.paused):
        # The state changed while it was sent, and the old one may have reached Temporal last.
        unsent = current.pause_unsent or current.paused != paused
        schedules.update_state(tx, sent.tenant_id, sent.task, set_at=None, pause_unsent=unsent)
    elif current.schedule is None:
        schedules.remove_state(tx, sent.tenant_id, sent.task)
    else:
        schedules.update_state(tx, sent.tenant_id, sent.task, set_at=ctx.now(), pause_unsent=False)
        follow_pause(ctx, tx, current, paused)


def follow_pause(ctx: Context, tx: Transaction, state: ScheduleState, paused: bool) -> None:
    """Adopt a pause or a resume that was made in Temporal."""
    if paused == state.paused or state.schedule is None:
        return
    schedules.update_state(tx, state.tenant_id, state.task, paused=paused)
    if paused:
        # Temporal does not say since when, so each time that did not fire counts as paused.
        schedules.drop_window(tx, state.tenant_id, state.task)
    else:
        schedules.begin_windows(tx, state.tenant_id, {state.task: state.schedule}, ctx.now())
    detail = {"task": state.task}
    audit_log.record(ctx, tx, state.tenant_id, audit_log.TEMPORAL, _kind(paused), detail)


def set_paused(ctx: Context, caller: Caller, tenant_name: str, name: str, paused: bool) -> Upcoming:
    tenant = access.tenant(ctx, caller, tenant_name, Right.WORK)
    with ctx.db.write(tenant.id) as tx:
        now, task = ctx.now(), tasks.named(tx, tenant.id, name)
        state = schedules.state(tx, tenant.id, name)
        if state is None or state.schedule is None:
            raise Conflict(
                f"The task {name} has no schedule in force; give it one, and approve that."
            )
        # Sent even if nothing changes here, as Temporal's UI may have changed it there.
        schedules.update_state(tx, tenant.id, name, paused=paused, pause_unsent=True, set_at=None)
        if paused:
            schedules.end_windows(tx, tenant.id, [name], now)
        elif state.paused:
            schedules.begin_windows(tx, tenant.id, {name: state.schedule}, now)
        audit_log.record(ctx, tx, tenant.id, caller.actor, _kind(paused), {"task": name})
        after_commit(tx, send_unsent, ctx, tenant.id)
        return upcoming(tx, task, now)


def upcoming(tx: Transaction, task: Task, now: datetime) -> Upcoming:
    state = schedules.state(tx, task.tenant_id, task.name)
    schedule = state.schedule if state else None
    paused = bool(state and state.paused)
    due = schedule.next_after(now) if schedule and not paused else None
    return {
        "schedule": tasks.spec_in_force(tx, task).schedule if schedule else None,
        "timezone": schedule.timezone if schedule else None,
        "in_words": schedule.in_words if schedule else None,
        "next_run": format_time(due) if due else None,
        "next_run_local": schedule.local(due) if schedule and due else None,
        "paused": paused,
    }


def due_soon(ctx: Context, within: timedelta) -> list[tuple[str, tasks.Revision]]:
    """The tenant's id and the approved revision of each task that is about to be due."""
    now = ctx.now()
    with ctx.db.read() as tx:
        near = schedules.overdue_windows(tx, now + within)
        found = [
            tasks.find(tx, window.tenant_id, window.task)
            for window in near
            if window.until is None and window.schedule.next_after(now) <= now + within
        ]
        return [
            (t.tenant_id, tasks.revision(tx, t.tenant_id, t.approved_digest))
            for t in found
            if t and t.approved_digest
        ]


async def _all_of(requests: Iterable[Awaitable[None]]) -> None:
    """Raises only after all have ended, since one still in flight could overtake the next try."""
    for error in filter(None, await asyncio.gather(*requests, return_exceptions=True)):
        raise error


async def _send(client: Client, tenant: str, state: ScheduleState, now: datetime) -> bool:
    if state.schedule is None:
        await temporal_schedules.delete(client, temporal_schedules.schedule_id(tenant, state.task))
        return False
    return await temporal_schedules.put(
        client,
        tenant,
        state.task,
        state.schedule,
        now,
        paused=state.paused,
        override=state.pause_unsent,
    )


def _kind(paused: bool) -> str:
    return "schedule.paused" if paused else "schedule.resumed"
