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
from midwatch.records.schedules import AlarmState, Span, alarms, spans
from midwatch.service.audit import audit_log
from midwatch.service.context import Site
from midwatch.service.runs import requests
from midwatch.service.runs.scheduled import has_record, record_missed
from midwatch.service.schedules import temporal_schedules
from midwatch.service.schedules.schedule_state import (
    follow_pause,
    set_alarms,
    spec_in_force,
    still_marked,
)

GRACE = timedelta(seconds=20)  # How long an alarm has to ring before the sweep steps in.
_BATCH = 100

_log = structlog.get_logger()


def sweep(site: Site) -> None:
    """Set the alarms that are out of step, and give each past due time its record."""
    with site.db.read() as tx:
        marked = schedules.alarms_where(tx, alarms.c.set_at.is_(None))
        overdue = schedules.spans_where(tx, spans.c.cursor <= site.now() - GRACE)
    # From the far end, since a large `apply` may be working through them at this moment.
    for alarm in still_marked(site, reversed(marked)):
        with _apart(alarm):
            set_alarms(site, alarm.tenant_id, [alarm])
    for span in overdue:
        with _apart(span):
            _account_for(site, span)


def patrol(site: Site) -> None:
    """Compare Temporal's schedules with the records: for pauses, losses and orphans."""
    listed = site.temporal.call(temporal_schedules.listed, timeout=120)
    with site.db.read() as tx:
        names = {tenant.id: tenant.name for tenant in tenants.every(tx)}
        known = {
            temporal_schedules.alarm_id(names[alarm.tenant_id], alarm.task): alarm
            for alarm in schedules.alarms_where(tx)
        }
    for orphan in listed.keys() - known.keys():
        site.temporal.call(partial(temporal_schedules.delete, name=orphan))
    for name, alarm in known.items():
        with _apart(alarm):
            if alarm.set_at and alarm.set_at < site.now() - RENEWAL:
                with site.db.write(alarm.tenant_id) as tx:
                    schedules.update_alarm(tx, alarm.tenant_id, alarm.task, set_at=None)
            elif alarm.set_at and listed.get(name) != alarm.paused:
                _inspect(site, alarm)


@contextmanager
def _apart(thing: AlarmState | Span) -> Iterator[None]:
    """Keep one task's trouble from the others. An outage ends the round."""
    try:
        yield
    except NotFound:
        pass  # Its tenant was removed just now.
    except RPCError as error:
        _log.error("alarm refused", tenant_id=thing.tenant_id, task=thing.task, error=str(error))


def _account_for(site: Site, span: Span) -> None:
    with site.db.write(span.tenant_id) as tx:
        silent = _pass_recorded(tx, span, site.now())
        alarm = schedules.alarm(tx, span.tenant_id, span.task)
    if silent is None:
        return
    if alarm and span.until is None:
        _inspect(site, alarm, silent)
    more = True
    while more:
        with site.db.write(span.tenant_id) as tx:
            more, late = _record_batch(site, tx, span)
        for run in late:
            requests.launch(site, run)


def _pass_recorded(tx: Transaction, span: Span, now: datetime) -> datetime | None:
    """Move the cursor up to the first overdue time that has no record, and return that."""
    for current in schedules.spans_where(tx, spans.c.id == span.id):
        for due in current.schedule.times_from(current.cursor):
            owed = _is_owed(current, due, now)
            if not (owed and has_record(tx, span.tenant_id, span.task, due)):
                schedules.advance(tx, current, due)
                return due if owed else None
    return None


def _record_batch(site: Site, tx: Transaction, stale: Span) -> tuple[bool, list[Run]]:
    """Whether more times are owed a record after these, and the runs to launch."""
    span = next(iter(schedules.spans_where(tx, spans.c.id == stale.id)), None)
    if span is None:
        return False, []
    now, times = site.now(), span.schedule.times_from(span.cursor)
    owed = list(islice(takewhile(lambda due: _is_owed(span, due, now), times), _BATCH))
    if not owed:
        return False, []
    silent = [due for due in owed if not has_record(tx, span.tenant_id, span.task, due)]
    timely = [due for due in silent[-1:] if _may_catch_up(tx, span, due, now)]
    missed = [due for due in silent if due not in timely]
    record_missed(site, tx, span.tenant_id, span.task, span.schedule, missed)
    enqueue = partial(requests.enqueue, site, tx, span.tenant_id, span.task, Trigger.SCHEDULE)
    late = [enqueue(audit_log.SYSTEM, due_at=due, scheduled_for=due) for due in timely]
    schedules.advance(tx, span, span.schedule.next_after(owed[-1]))
    return len(owed) == _BATCH, late


def _may_catch_up(tx: Transaction, span: Span, due: datetime, now: datetime) -> bool:
    alarm = schedules.alarm(tx, span.tenant_id, span.task)
    if alarm is None or alarm.schedule is None or alarm.paused:
        return False  # Its owner has since said that it is not to run.
    spec = spec_in_force(tx, tasks.named(tx, span.tenant_id, span.task))
    return not span.schedule.is_missed(due, now, spec.catch_up)


def _is_owed(span: Span, due: datetime, now: datetime) -> bool:
    return span.covers(due) and due <= now - GRACE


def _inspect(site: Site, alarm: AlarmState, silent: datetime | None = None) -> None:
    """Follow a pause in Temporal, and mark an alarm that is gone or did not ring at `silent`."""
    with site.db.read() as tx:
        name = temporal_schedules.alarm_id(tenants.get(tx, alarm.tenant_id).name, alarm.task)
    found = site.temporal.call(partial(temporal_schedules.describe, name=name))
    with site.db.write(alarm.tenant_id) as tx:
        if alarm.pause_unsent or schedules.alarm(tx, alarm.tenant_id, alarm.task) != alarm:
            return
        if found:
            follow_pause(site, tx, alarm, found.schedule.state.paused)
        if found is None or (silent and _slept_through(found, silent)):
            schedules.update_alarm(tx, alarm.tenant_id, alarm.task, set_at=None)


def _slept_through(found: ScheduleDescription, due: datetime) -> bool:
    rings = [action.scheduled_at for action in found.info.recent_actions]
    return not found.schedule.state.paused and due not in rings
