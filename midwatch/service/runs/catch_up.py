"""Periodic jobs that repair Temporal's schedules, and give each missed due time its run.

Both are safe on several workers at once: each write checks again, in the tenant's transaction.
"""

from datetime import datetime, timedelta
from functools import partial
from itertools import islice, takewhile

from temporalio.client import ScheduleDescription

from midwatch.model.schedules.temporal_spec import RENEWAL
from midwatch.records import schedules, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.schedules import ScheduleState, ScheduleWindow
from midwatch.service.background import isolated
from midwatch.service.context import Context
from midwatch.service.runs import lifecycle
from midwatch.service.runs.scheduled import has_record, record_missed, run_for
from midwatch.service.schedules import temporal_schedules
from midwatch.service.schedules.schedule_state import (
    follow_pause,
    push_to_temporal,
    still_unsent,
)

GRACE = timedelta(seconds=20)  # How long Temporal has to fire a schedule before this steps in.
_BATCH = 100


def catch_up(ctx: Context) -> None:
    """Send the unsent schedules, and create a run for each past due time that has none."""
    with ctx.db.read() as tx:
        unsent = schedules.unsent_states(tx)
        overdue = schedules.overdue_windows(tx, ctx.now() - GRACE)
    # In reverse, so as not to repeat the work of a large `apply` that is sending them in order.
    for state in still_unsent(ctx, reversed(unsent)):
        with isolated(tenant_id=state.tenant_id, task=state.task):
            push_to_temporal(ctx, state.tenant_id, [state])
    for window in overdue:
        with isolated(tenant_id=window.tenant_id, task=window.task):
            _catch_up_window(ctx, window)


def reconcile_schedules(ctx: Context) -> None:
    """Compare Temporal's schedules with the database, to find paused, lost and orphaned ones."""
    listed = ctx.temporal.call(temporal_schedules.listed, timeout=120)
    with ctx.db.read() as tx:
        names = {tenant.id: tenant.name for tenant in tenants.every(tx)}
        known = {
            temporal_schedules.schedule_id(names[state.tenant_id], state.task): state
            for state in schedules.all_states(tx)
        }
    for orphan in listed.keys() - known.keys():
        with isolated(schedule=orphan):
            ctx.temporal.call(partial(temporal_schedules.delete, name=orphan))
    for name, state in known.items():
        with isolated(schedule=name):
            if state.set_at and state.set_at < ctx.now() - RENEWAL:
                with ctx.db.write(state.tenant_id) as tx:
                    schedules.update_state(tx, state.tenant_id, state.task, set_at=None)
            elif state.set_at and listed.get(name) != state.paused:
                _inspect(ctx, state)


def _catch_up_window(ctx: Context, window: ScheduleWindow) -> None:
    with ctx.db.write(window.tenant_id) as tx:
        unrecorded = _skip_recorded(tx, window.id, ctx.now())
        state = schedules.state(tx, window.tenant_id, window.task)
    if unrecorded is None:
        return
    if state and window.until is None:
        _inspect(ctx, state, unrecorded)
    more = True
    while more:
        with ctx.db.write(window.tenant_id) as tx:
            more = _record_batch(ctx, tx, window.id)


def _skip_recorded(tx: Transaction, window_id: int, now: datetime) -> datetime | None:
    """Move the cursor up to the first overdue time that has no run, and return that time."""
    if window := schedules.window(tx, window_id):
        for due in window.schedule.times_from(window.cursor):
            overdue = _is_overdue(window, due, now)
            if not (overdue and has_record(tx, window.tenant_id, window.task, due)):
                schedules.advance(tx, window, due)
                return due if overdue else None
    return None


def _record_batch(ctx: Context, tx: Transaction, window_id: int) -> bool:
    """Returns whether more overdue times may follow these."""
    if (window := schedules.window(tx, window_id)) is None:
        return False
    now, times = ctx.now(), window.schedule.times_from(window.cursor)
    overdue = list(islice(takewhile(lambda due: _is_overdue(window, due, now), times), _BATCH))
    if not overdue:
        return False
    unrecorded = [due for due in overdue if not has_record(tx, window.tenant_id, window.task, due)]
    timely = [due for due in unrecorded[-1:] if _may_catch_up(tx, window, due, now)]
    missed = [due for due in unrecorded if due not in timely]
    record_missed(ctx, tx, window.tenant_id, window.task, window.schedule, missed)
    for due in timely:
        lifecycle.enqueue(ctx, tx, run_for(window.tenant_id, window.task, due))
    schedules.advance(tx, window, window.schedule.next_after(overdue[-1]))
    return len(overdue) == _BATCH


def _may_catch_up(tx: Transaction, window: ScheduleWindow, due: datetime, now: datetime) -> bool:
    state = schedules.state(tx, window.tenant_id, window.task)
    if state is None or state.schedule is None or state.paused:
        return False  # The schedule has since been removed or paused.
    spec = tasks.spec_in_force(tx, tasks.named(tx, window.tenant_id, window.task))
    return not window.schedule.is_missed(due, now, spec.catch_up)


def _is_overdue(window: ScheduleWindow, due: datetime, now: datetime) -> bool:
    return window.covers(due) and due <= now - GRACE


def _inspect(ctx: Context, state: ScheduleState, expected: datetime | None = None) -> None:
    """Adopt a pause made in Temporal, and resend a schedule that is gone or did not fire."""
    with ctx.db.read() as tx:
        name = temporal_schedules.schedule_id(tenants.get(tx, state.tenant_id).name, state.task)
    found = ctx.temporal.call(partial(temporal_schedules.describe, name=name))
    with ctx.db.write(state.tenant_id) as tx:
        if state.pause_unsent or schedules.state(tx, state.tenant_id, state.task) != state:
            return
        if found:
            follow_pause(ctx, tx, state, found.schedule.state.paused)
        if found is None or (expected and _failed_to_fire(found, expected)):
            schedules.update_state(tx, state.tenant_id, state.task, set_at=None)


def _failed_to_fire(found: ScheduleDescription, due: datetime) -> bool:
    fired = [action.scheduled_at for action in found.info.recent_actions]
    return not found.schedule.state.paused and due not in fired
