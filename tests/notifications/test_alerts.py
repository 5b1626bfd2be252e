"""What counts as a fault of the platform, and who hears of it, once."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from midwatch.model.access import Caller, Role
from midwatch.model.runs.run import Trigger
from midwatch.model.units import MiB
from midwatch.records import notifications, runs, tenants
from midwatch.service.admin import health
from midwatch.service.admin.alerts import Alerter
from midwatch.service.context import open_context
from midwatch.service.notifications import channels
from midwatch.service.notifications.delivery import deliver
from midwatch.service.reports.overnight import overnight
from midwatch.service.runs import lifecycle
from midwatch.service.tenants import accounts
from midwatch.stack.system import as_root
from tests.support import eventually
from tests.support.clock import Clock
from tests.support.hosts import beat
from tests.support.simulator import Simulator

DOWN, UP = "Midwatch cannot get work done", "Midwatch gets work done again"
HANGS = "dockerd at /run/private.sock hangs."


@pytest.fixture
def sim(request, temporal, ctx):
    ctx.now = Clock()
    accounts.bootstrap(ctx)
    sim = Simulator(ctx)
    sim.task(request.getfixturevalue("tenant"))
    return sim


@pytest.fixture
def listen(ctx, upstreams):
    """Give the tenant a channel, and return the server behind it."""

    def listen(name):
        host = upstreams.host().serve()
        with ctx.db.read() as tx:
            tenant = tenants.find(tx, name)
        url = f"jsons://{host.name}".encode()
        sealed = ctx.keyring.of(tenant.id).seal(channels._label("ops"), url)
        with ctx.db.write(tenant.id) as tx:
            notifications.put_channel(tx, tenant.id, "ops", "JSON", sealed)
        return host

    return listen


@pytest.fixture
def titles(received):
    return lambda host: [message["title"] for message in received(host)]


def failing(ctx):
    return {fault.check for fault in health.examine(ctx).faults}


def rounds(sim, alerters, count, fault=None):
    """Each round, half a minute passes."""
    for _ in range(count):
        sim.pass_time(30)
        beat(sim.ctx, fault=fault)
        for alerter in alerters:
            alerter.check()


def started(sim, *alerters):
    """Wait until the alerters have read the channels and fetched the keys."""
    rounds(sim, alerters, 1)
    with sim.ctx.db.read() as tx:
        ids = [tenant.id for tenant in tenants.every(tx)]
    eventually(lambda: all(each._ctx.keyring.has(id) for each in alerters for id in ids))
    return alerters


@contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def test_only_a_wait_for_the_platform_is_a_fault(sim, ctx, operator, tenant):
    def give_sandbox(run_id):
        with ctx.db.write(tenant.id) as tx:
            lifecycle.sandbox_started(ctx, tx, runs.get(tx, run_id), "sandbox", "image")

    sim.slots = 1
    sim.pass_time(0)
    first, second = sim.ask(tenant), sim.ask(tenant)
    sim.arrive(tenant, "report", Trigger.API, scheduled_for=ctx.now().replace(year=2030))
    assert failing(ctx) == set()
    sim.pass_time(3600)
    assert "for a sandbox" in health.examine(ctx).fault("runs").finding.detail
    give_sandbox(first)
    assert failing(ctx) == set(), "one waits for a busy host, and one for its time"

    beat(ctx, fault=HANGS)
    assert failing(ctx) == {"workers", "runs"}
    beat(ctx)
    sim.control("cancel", tenant, second)
    with ctx.db.write(tenant.id) as tx:
        lifecycle.create(ctx, tx, lifecycle.NewRun(tenant.id, "report", Trigger.API, "test"))
    sim.pass_time(3600)
    assert "to be admitted" in health.examine(ctx).fault("runs").finding.detail
    accounts.create(ctx, operator, "other", "power")
    told = {name: health.describe(ctx, Caller("a", Role.OWNER, name)) for name in ("acme", "other")}
    assert told == {"acme": ["Runs wait too long to start."], "other": []}


def test_the_operator_and_tenants_with_work_hear_once_and_again_on_recovery(
    sim, ctx, operator, tenant, listen, received, titles
):
    accounts.create(ctx, operator, "idle", "power")
    ops, acme, idle = listen("default"), listen("acme"), listen("idle")
    alerters = started(sim, *(Alerter(ctx, standby=standby) for standby in (False, False, True)))
    beat(ctx, fault=HANGS)
    run = sim.ask(tenant)
    rounds(sim, alerters, 1, HANGS)
    rounds(sim, alerters, 1)
    deliver(ctx, alerts=True)
    assert titles(ops) == [], "a brief fault is not news"

    rounds(sim, alerters, 8, HANGS)
    sim.control("cancel", tenant, run)
    rounds(sim, alerters, 3, HANGS)
    deliver(ctx, alerts=True)
    assert (titles(ops), titles(acme)) == ([DOWN], [DOWN])
    assert HANGS in received(ops)[0]["message"]
    assert "private" not in str(received(acme))
    owner = Caller("a", Role.OWNER, "acme")
    assert overnight(ctx, owner, "acme")["faults"] == ["No host can start a sandbox."]

    rounds(sim, alerters, 4)
    deliver(ctx, alerts=True)
    assert (titles(ops), titles(acme), titles(idle)) == ([DOWN, UP], [DOWN, UP], [])
    night = overnight(ctx, owner, "acme")
    assert (night["faults"], [bool(each["ended_at"]) for each in night["incidents"]]) == ([], [1])


def test_a_file_store_that_hangs_is_named_and_notified_by_a_process_that_ran_nothing(
    sim, ctx, minio, listen, received
):
    ops = listen("default")
    with open_context(ctx.settings) as fresh:
        fresh.now = ctx.now
        alerters = started(sim, Alerter(fresh, standby=False))
        with stopped(minio.process.pid):
            assert failing(fresh) == {"s3"}
            threads = threading.active_count()
            rounds(sim, alerters, 20)
            eventually(lambda: threading.active_count() <= threads + 1)
            deliver(fresh, alerts=True)
    [message] = received(ops)
    assert "The file store does not answer." in message["message"]


@pytest.mark.parametrize("database", ["postgresql"])
def test_a_database_that_hangs_is_notified_without_it(sim, ctx, tenant, listen, titles):
    ops, acme = listen("default"), listen("acme")
    sim.ask(tenant)
    alerters = started(sim, Alerter(ctx, standby=False), Alerter(ctx, standby=True))
    with ctx.db.read() as tx:
        backend = tx.exec_driver_sql("SELECT pg_backend_pid()").scalar()
    server = int(Path(f"/proc/{backend}/stat").read_text().rpartition(")")[2].split()[1])
    children = subprocess.check_output(["pgrep", "-P", str(server)]).split()
    with stopped(server, *map(int, children)):
        for _ in range(4):
            ctx.now.time += ctx.settings.stall_timeout / 4
            for alerter in alerters:
                alerter.check()
        assert failing(ctx) == {"records"}
        assert (titles(ops), titles(acme)) == ([DOWN], [DOWN])
    sim.finish(sim.running()[0])
    eventually(lambda: not failing(ctx))
    rounds(sim, alerters, 4)
    deliver(ctx, alerts=True)
    assert (titles(ops), titles(acme)) == ([DOWN, UP], [DOWN, UP])


def test_a_disk_with_no_room_for_a_row_is_notified_once(sim, ctx, tmp_path, listen, received):
    ops, home = listen("default"), tmp_path / "small"
    home.mkdir()
    subprocess.run(as_root(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", home]), check=True)
    try:
        shutil.copytree(ctx.settings.home, home, dirs_exist_ok=True)
        settings = ctx.settings.model_copy(update={"home": home, "disk_reserve": MiB})
        with open_context(settings) as small:
            small.now = ctx.now
            with small.db.read() as tx:  # So that the next write has to grow the log.
                tx.exec_driver_sql("COMMIT")
                tx.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            alerters = started(sim, Alerter(small, standby=False), Alerter(small, standby=True))
            with suppress(OSError):
                (home / "filler").write_bytes(bytes(16 * MiB))
            assert "disk" in failing(small)
            rounds(sim, alerters, 4)
            [message] = received(ops)
            assert "The server's disk is full." in message["message"]
            (home / "filler").unlink()
            rounds(Simulator(small), alerters, 4)
            deliver(small, alerts=True)
    finally:
        subprocess.run(as_root(["umount", "--lazy", home]), check=True)
    assert [message["title"] for message in received(ops)] == [DOWN, UP]


def test_skipped_overlaps_are_coalesced_and_link_to_the_run_that_blocks_them(
    sim, ctx, tenant, listen, received
):
    acme = listen("acme")
    blocker, *_ = [sim.arrive(tenant, "report", Trigger.SCHEDULE) for _ in range(2)]
    deliver(ctx)
    for _ in range(3):
        sim.arrive(tenant, "report", Trigger.SCHEDULE)
    deliver(ctx)
    [first] = received(acme)
    assert first["title"] == "report was skipped"
    assert first["message"].endswith(f"/runs/{blocker}")
    sim.pass_time(3600)
    deliver(ctx)
    assert "This happened 3 times" in received(acme)[1]["message"]
