"""One more run or task costs the database the same, however many there are already.

The cost is counted in SQLite's own instructions, so no clock and no noise come into it. The
tenant's tier limits neither runs nor storage; what those limits add up is in docs/performance.md.
"""

import re
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sa

from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import Trigger
from midwatch.records import notifications, runs, totals
from midwatch.records.schedules import alarms, spans
from midwatch.records.tasks import tasks as task_rows
from midwatch.service.reports import overnight
from midwatch.service.runs import admission, catch_up, control, gates, scheduler
from midwatch.service.runs.ownership import Workflow
from midwatch.service.runs.requests import enqueue, listing
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from midwatch.service.tenants.api_keys import INSTALLATION
from tests.support.clock import Clock
from tests.support.simulator import FAILED, Floor

FEW, MANY = 20, 2000
RARELY = {"schedule": "0 3 29 2 *", "timezone": "UTC"}


@pytest.fixture
def floor(temporal, site, tenant):
    site.now = Clock()
    with site.db.write(tenant.id) as tx:
        notifications.put_channel(tx, tenant.id, "phone", "ntfy", b"")
    floor = Floor(site, slots=1)
    floor.task(tenant)
    floor.task(tenant, "nightly")
    return floor


@contextmanager
def counting(site):
    """For each statement, the most instructions that it took."""
    most = Counter()

    def begin(connection, _cursor, statement, *_):
        gist, taken = re.sub(r"SELECT [^()]*?\sFROM", "SELECT FROM", statement), 0

        def step():
            nonlocal taken
            taken += 1
            most[gist] = max(most[gist], taken)

        connection.connection.set_progress_handler(step, 1)

    sa.event.listen(site.db._engine, "before_cursor_execute", begin)
    yield most
    sa.event.remove(site.db._engine, "before_cursor_execute", begin)
    site.db._engine.dispose()


def copy(site, count, table, varied, **key):
    """Add rows like the one that has this key, but for what `varied` gives for each number."""
    with site.db.write("copies") as tx:
        row = tx.execute(sa.select(table).filter_by(**key)).first()._asdict()
        made = tx.scalar(sa.select(sa.func.count()).select_from(table))
        tx.execute(sa.insert(table), [row | varied(made + n + 1) for n in range(count)])


def copy_run(floor, count, run_id, **columns):
    arrived = floor[run_id].queued_at

    def varied(n):
        names = {"id": f"copy{n}", "workflow_id": f"copy{n}"}
        return names | columns | {"queued_at": arrived + timedelta(microseconds=n)}

    copy(floor.site, count, runs.runs, varied, id=run_id)


def ended_runs(floor, tenant, count):
    floor.finish(run := floor.ask(tenant, "nightly"))
    copy_run(floor, count, run)
    floor.pass_time(3 * 86400)


def waiting_runs(floor, tenant, count):
    floor.ask(tenant)
    copy_run(floor, count, floor.ask(tenant))


def runs_for_later(floor, tenant, count):
    later = floor.site.now() + timedelta(days=30)
    copy_run(floor, count, arrive(floor, tenant, "report", Trigger.API, scheduled_for=later))


def sent_notices(floor, tenant, count):
    floor.finish(floor.ask(tenant), outcome=FAILED)
    sent = {"send_at": None, "sent_at": floor.site.now(), "fold": None}
    copy(floor.site, count, notifications.notices, lambda n: sent | {"id": 10_000 * count + n})


def other_tasks(floor, tenant, count):
    floor.task(tenant, name := f"like-{count}", **RARELY)
    copy(floor.site, count, task_rows, lambda n: {"name": f"copy{n}"}, name=name)
    copy(floor.site, count, alarms, lambda n: {"task": f"copy{n}"}, task=name)
    copy(floor.site, count, spans, lambda n: {"id": 10_000 + n, "task": f"copy{n}"}, task=name)


def arrive(floor, tenant, task, trigger, **columns):
    floor.pass_time(1)
    with floor.site.db.write(tenant.id) as tx:
        run = enqueue(floor.site, tx, tenant.id, task, trigger, "test", **columns)
    admission.admit(floor.site, Workflow(run.workflow_id, "first"), Request(tenant.name, task))
    return run.id


def work(floor, tenant, new):
    """Tasks come and go, runs are asked for and end, lists are read, and the chores go round."""
    site, owner = floor.site, (floor.site, INSTALLATION, tenant.name)
    floor.task(tenant, new, **RARELY)
    floor.task(tenant, f"{new}-next", after=new)
    arrive(floor, tenant, "nightly", Trigger.SCHEDULE)
    arrive(floor, tenant, "nightly", Trigger.API)
    floor.finish(*floor.running(), outcome=FAILED)
    floor.ask_again(tenant, *floor.running())
    floor.finish(*floor.running())
    for task in (f"{new}-next", new, "nightly"):
        revisions.remove(*owner, task)
    floor.task(tenant, "nightly")

    listing(*owner, limit=5)
    listing(*owner, task="nightly", limit=5)
    revisions.listing(*owner, None, 5)

    for chore in (catch_up.sweep, scheduler.wake_stranded, gates.remind_and_expire):
        chore(site)
    control.end_long_pauses(site)
    schedule_state.due_soon(site, timedelta(minutes=1))
    with site.db.read() as tx:
        notifications.ready(tx, site.now(), 5)
        for first in runs.waiting(tx, site.now(), None, 1):
            runs.waiting(tx, site.now(), first, 5)


def grown(floor, tenant, crowd, action):
    """The statements that take an instruction or more for each of the crowd."""
    costs = []
    for count in (FEW, MANY):
        crowd(floor, tenant, count)
        with counting(floor.site) as cost:
            action(count)
        costs.append(cost)
    few, many = costs
    assert few
    return {statement: n for statement, n in many.items() if n - few[statement] >= MANY}


@pytest.mark.parametrize(
    "crowd", [ended_runs, waiting_runs, runs_for_later, sent_notices, other_tasks]
)
def test_the_daily_work_does_not_grow_with(crowd, floor, tenant):
    assert grown(floor, tenant, crowd, lambda count: work(floor, tenant, f"new-{count}")) == {}


def test_last_night_and_the_open_month_are_read_without_the_history(floor, site, tenant):
    def read(_count):
        overnight.overnight(site, INSTALLATION, tenant.name)
        with site.db.read() as tx:
            totals.unsettled_tenants(tx, "2025-01", {tenant.id, "another"})

    assert grown(floor, tenant, ended_runs, read) == {}


def test_a_statement_that_does_grow_is_found(floor, site, tenant):
    def read(_count):
        with site.db.read() as tx:
            runs.find(tx, message="no index has this")

    assert len(grown(floor, tenant, ended_runs, read)) == 1
