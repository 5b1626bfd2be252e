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

from midwatch.model.runs.run import Trigger
from midwatch.records import notifications, runs, totals
from midwatch.records.schedules import states, windows
from midwatch.records.tasks import tasks as task_rows
from midwatch.service.reports import overnight
from midwatch.service.runs import admission, catch_up, control, gates, workflow_outbox
from midwatch.service.runs.requests import listing
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from midwatch.service.tenants.api_keys import INSTALLATION
from tests.support.clock import Clock
from tests.support.simulator import FAILED, Simulator

FEW, MANY = 20, 2000
RARELY = {"schedule": "0 3 29 2 *", "timezone": "UTC"}


@pytest.fixture
def sim(temporal, ctx, tenant):
    ctx.now = Clock()
    with ctx.db.write(tenant.id) as tx:
        notifications.put_channel(tx, tenant.id, "phone", "ntfy", b"")
    sim = Simulator(ctx, slots=1)
    sim.task(tenant)
    sim.task(tenant, "nightly")
    return sim


@contextmanager
def counting(ctx):
    """For each statement, the most instructions that it took."""
    most = Counter()

    def begin(connection, _cursor, statement, *_):
        gist, taken = re.sub(r"SELECT [^()]*?\sFROM", "SELECT FROM", statement), 0

        def step():
            nonlocal taken
            taken += 1
            most[gist] = max(most[gist], taken)

        connection.connection.set_progress_handler(step, 1)

    sa.event.listen(ctx.db._engine, "before_cursor_execute", begin)
    yield most
    sa.event.remove(ctx.db._engine, "before_cursor_execute", begin)
    ctx.db._engine.dispose()


def copy(ctx, count, table, varied, **key):
    """Add rows like the one that has this key, but for what `varied` gives for each number."""
    with ctx.db.write("copies") as tx:
        row = tx.execute(sa.select(table).filter_by(**key)).first()._asdict()
        made = tx.scalar(sa.select(sa.func.count()).select_from(table))
        tx.execute(sa.insert(table), [row | varied(made + n + 1) for n in range(count)])


def copy_run(sim, count, run_id, **columns):
    arrived = sim[run_id].queued_at

    def varied(n):
        names = {"id": f"copy{n}", "workflow_id": f"copy{n}"}
        return names | columns | {"queued_at": arrived + timedelta(microseconds=n)}

    copy(sim.ctx, count, runs.runs, varied, id=run_id)


def ended_runs(sim, tenant, count):
    sim.finish(run := sim.ask(tenant, "nightly"))
    copy_run(sim, count, run)
    sim.pass_time(3 * 86400)


def waiting_runs(sim, tenant, count):
    sim.ask(tenant)
    copy_run(sim, count, sim.ask(tenant))


def runs_for_later(sim, tenant, count):
    later = sim.ctx.now() + timedelta(days=30)
    copy_run(sim, count, sim.arrive(tenant, "report", Trigger.API, scheduled_for=later))


def sent_notifications(sim, tenant, count):
    sim.finish(sim.ask(tenant), outcome=FAILED)
    sent = {"send_at": None, "sent_at": sim.ctx.now(), "fold": None}
    copy(sim.ctx, count, notifications.outbox, lambda n: sent | {"id": 10_000 * count + n})


def other_tasks(sim, tenant, count):
    sim.task(tenant, name := f"like-{count}", **RARELY)
    copy(sim.ctx, count, task_rows, lambda n: {"name": f"copy{n}"}, name=name)
    copy(sim.ctx, count, states, lambda n: {"task": f"copy{n}"}, task=name)
    copy(sim.ctx, count, windows, lambda n: {"id": 10_000 + n, "task": f"copy{n}"}, task=name)


def work(sim, tenant, new):
    """Tasks come and go, runs are asked for and end, lists are read, and the periodic jobs run."""
    ctx, owner = sim.ctx, (sim.ctx, INSTALLATION, tenant.name)
    sim.task(tenant, new, **RARELY)
    sim.task(tenant, f"{new}-next", after=new)
    sim.arrive(tenant, "nightly", Trigger.SCHEDULE)
    sim.arrive(tenant, "nightly", Trigger.API)
    sim.finish(*sim.running(), outcome=FAILED)
    sim.ask_again(tenant, *sim.running())
    sim.finish(*sim.running())
    for task in (f"{new}-next", new, "nightly"):
        revisions.remove(*owner, task)
    sim.task(tenant, "nightly")

    listing(*owner, limit=5)
    listing(*owner, task="nightly", limit=5)
    revisions.listing(*owner, None, 5)

    for job in (catch_up.catch_up, admission.wake_unplaceable, gates.remind_and_expire):
        job(ctx)
    control.end_long_pauses(ctx)
    workflow_outbox.send_pending(ctx)
    schedule_state.due_soon(ctx, timedelta(minutes=1))
    with ctx.db.read() as tx:
        notifications.ready(tx, ctx.now(), 5)
        for first in runs.waiting(tx, ctx.now(), None, 1):
            runs.waiting(tx, ctx.now(), first, 5)


def grown(sim, tenant, crowd, action):
    """The statements that take an instruction or more for each of the crowd."""
    costs = []
    for count in (FEW, MANY):
        crowd(sim, tenant, count)
        with counting(sim.ctx) as cost:
            action(count)
        costs.append(cost)
    few, many = costs
    assert few
    return {statement: n for statement, n in many.items() if n - few[statement] >= MANY}


@pytest.mark.parametrize(
    "crowd", [ended_runs, waiting_runs, runs_for_later, sent_notifications, other_tasks]
)
def test_the_daily_work_does_not_grow_with(crowd, sim, tenant):
    assert grown(sim, tenant, crowd, lambda count: work(sim, tenant, f"new-{count}")) == {}


def test_last_night_and_the_open_month_are_read_without_the_history(sim, ctx, tenant):
    def read(_count):
        overnight.overnight(ctx, INSTALLATION, tenant.name)
        with ctx.db.read() as tx:
            totals.unsettled_tenants(tx, "2025-01", {tenant.id, "another"})

    assert grown(sim, tenant, ended_runs, read) == {}


def test_a_statement_that_does_grow_is_found(sim, ctx, tenant):
    def read(_count):
        with ctx.db.read() as tx:
            runs.find(tx, message="no index has this")

    assert len(grown(sim, tenant, ended_runs, read)) == 1
