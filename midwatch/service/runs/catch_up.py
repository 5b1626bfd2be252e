"""The rounds that make up for whatever an alarm, or the process that was to set it, left undone.

Both are safe on several workers at once: each write checks again, in the tenant's transaction.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from itertools import islice, takewhile

import structlog
from temporalio.client import ScheduleDescription
from temporalio.service import RPCError

from midwatch.model.errors import NotFound
from midwatch.model.runs.run import Trigger
from midwatch.model.schedules.temporal_spec import RENEWAL
from midwatch.records import schedules, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.records.schedules import ScheduleState, ScheduleWindow, states, windows
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.runs import requests
from midwatch.service.runs.scheduled import has_record, record_missed
from midwatch.service.schedules import temporal_schedules
from midwatch.service.schedules.schedule_state import (
    follow_pause,
    push_to_temporal,
    spec_in_force,
    still_marked,
)

GRACE = timedelta(seconds=20)  # How long an alarm has to ring before the sweep steps in.
_BATCH = 100

_log = structlog.get_logger()


def catch_up(ctx: Context) -> None:
    """Set the alarms that are out of step, and give each past due time its record."""
    with ctx.db.read() as tx:
        marked = schedules.states_where(tx, states.c.set_at.is_(None))
        overdue = schedules.windows_where(tx, windows.c.cursor <= ctx.now() - GRACE)
    # From the far end, since a large `apply` may be working through them at this moment.
    for alarm in still_marked(ctx, reversed(marked)):
        with _apart(alarm):
            push_to_temporal(ctx, alarm.tenant_id, [alarm])
    for span in overdue:
        with _apart(span):
            _account_for(ctx, span)


def reconcile_schedules(ctx: Context) -> None:
    """Compare Temporal's schedules with the records: for pauses, losses and orphans."""
    listed = ctx.temporal.call(temporal_schedules.listed, timeout=120)
    with ctx.db.read() as tx:
        names = {tenant.id: tenant.name for tenant in tenants.every(tx)}
        known = {
            temporal_schedules.schedule_id(names[alarm.tenant_id], alarm.task): alarm
            for alarm in schedules.states_where(tx)
        }
    for orphan in listed.keys() - known.keys():
        ctx.temporal.call(partial(temporal_schedules.delete, name=orphan))
    for name, alarm in known.items():
        with _apart(alarm):
            if alarm.set_at and alarm.set_at < ctx.now() - RENEWAL:
                with ctx.db.write(alarm.tenant_id) as tx:
                    schedules.update_state(tx, alarm.tenant_id, alarm.task, set_at=None)
            elif alarm.set_at and listed.get(name) != alarm.paused:
                _inspect(ctx, alarm)


@contextmanager
def _apart(thing: ScheduleState | ScheduleWindow) -> Iterator[None]:
    """Keep one task's trouble from the others. An outage ends the round."""
    try:
        yield
    except NotFound:
        pass  # Its tenant was removed just now.
    except RPCError as error:
        _log.error("alarm refused", tenant_id=thing.tenant_id, task=thing.task, error=str(error))


def _account_for(ctx: Context, span: ScheduleWindow) -> None:
    with ctx.db.write(span.tenant_id) as tx:
        silent = _pass_recorded(tx, span, ctx.now())
        alarm = schedules.state(tx, span.tenant_id, span.task)
    if silent is None:
        return
    if alarm and span.until is None:
        _inspect(ctx, alarm, silent)
    more = True
    while more:
        with ctx.db.write(span.tenant_id) as tx:
            more, late = _record_batch(ctx, tx, span)
        for run in late:
            requests.launch(ctx, run)


def _pass_recorded(tx: Transaction, span: ScheduleWindow, now: datetime) -> datetime | None:
    """Move the cursor up to the first overdue time that has no record, and return that."""
    for current in schedules.windows_where(tx, windows.c.id == span.id):
        for due in current.schedule.times_from(current.cursor):
            owed = _is_owed(current, due, now)
            if not (owed and has_record(tx, span.tenant_id, span.task, due)):
                schedules.advance(tx, current, due)
                return due if owed else None
    return None


def _record_batch(ctx: Context, tx: Transaction, stale: ScheduleWindow) -> tuple[bool, list[Run]]:
    """Whether more times are owed a record after these, and the runs to launch."""
    span = next(iter(schedules.windows_where(tx, windows.c.id == stale.id)), None)
    if span is None:
        return False, []
    now, times = ctx.now(), span.schedule.times_from(span.cursor)
    owed = list(islice(takewhile(lambda due: _is_owed(span, due, now), times), _BATCH))
    if not owed:
        return False, []
    silent = [due for due in owed if not has_record(tx, span.tenant_id, span.task, due)]
    timely = [due for due in silent[-1:] if _may_catch_up(tx, span, due, now)]
    missed = [due for due in silent if due not in timely]
    record_missed(ctx, tx, span.tenant_id, span.task, span.schedule, missed)
    enqueue = partial(requests.enqueue, ctx, tx, span.tenant_id, span.task, Trigger.SCHEDULE)
    late = [enqueue(audit_log.SYSTEM, due_at=due, scheduled_for=due) for due in timely]
    schedules.advance(tx, span, span.schedule.next_after(owed[-1]))
    return len(owed) == _BATCH, late


def _may_catch_up(tx: Transaction, span: ScheduleWindow, due: datetime, now: datetime) -> bool:
    alarm = schedules.state(tx, span.tenant_id, span.task)
    if alarm is None or alarm.schedule is None or alarm.paused:
        return False  # Its owner has since said that it is not to run.
    spec = spec_in_force(tx, tasks.named(tx, span.tenant_id, span.task))
    return not span.schedule.is_missed(due, now, spec.catch_up)


def _is_owed(span: ScheduleWindow, due: datetime, now: datetime) -> bool:
    return span.covers(due) and due <= now - GRACE


def _inspect(ctx: Context, alarm: ScheduleState, silent: datetime | None = None) -> None:
    """Follow a pause in Temporal, and mark an alarm that is gone or did not ring at `silent`."""
    with ctx.db.read() as tx:
        name = temporal_schedules.schedule_id(tenants.get(tx, alarm.tenant_id).name, alarm.task)
    found = ctx.temporal.call(partial(temporal_schedules.describe, name=name))
    with ctx.db.write(alarm.tenant_id) as tx:
        if alarm.pause_unsent or schedules.state(tx, alarm.tenant_id, alarm.task) != alarm:
            return
        if found:
            follow_pause(ctx, tx, alarm, found.schedule.state.paused)
        if found is None or (silent and _slept_through(found, silent)):
            schedules.update_state(tx, alarm.tenant_id, alarm.task, set_at=None)


def _slept_through(found: ScheduleDescription, due: datetime) -> bool:
    rings = [action.scheduled_at for action in found.info.recent_actions]
    return not found.schedule.state.paused and due not in rings
