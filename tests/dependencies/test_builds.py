"""The states of builds, and of the runs that wait for them. No installer runs here."""

import os
from datetime import timedelta

import pytest

from midwatch.model.dependencies.activity_io import Conclusion
from midwatch.model.errors import Fenced
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import EMPTY, Node
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.runs.run import Reason, Status
from midwatch.records import environments, storage_use
from midwatch.service.dependencies import builds, packages
from midwatch.service.environments import requests
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import prune, unused_environments, verify
from midwatch.service.workspaces.store import Store
from tests.support.clock import Clock
from tests.support.postgres import on_both_databases
from tests.support.simulator import Simulator

RICH = {"python": ["rich"]}
SIZE = 100_000


@pytest.fixture
def sim(temporal, ctx):
    ctx.now = Clock()
    return Simulator(ctx)


def builds_of(ctx, tenant):
    with ctx.db.read() as tx:
        return environments.matching(tx, tenant_id=tenant.id)


def finish(ctx, attempt, version="1"):
    with Store(ctx, attempt.tenant_id) as store:
        editor = TreeEditor(store.trees, EMPTY)
        editor.set(b"python", store.write_file(b"python", Node(Kind.FILE), [os.urandom(SIZE)]))
        result = {"root": editor.save(), "digest": f"sha256:{version}", "platform": "test"}
        listed = [{"ecosystem": "python", "name": "rich", "version": version}]
        with store.recording() as tx:
            builds.succeed(ctx, tx, builds.fence(tx, attempt), listed, {}, **result)


def install(ctx, tenant, version="1"):
    finish(ctx, builds.place(ctx, builds_of(ctx, tenant)[0].id), version)


@on_both_databases
def test_many_runs_wait_for_one_build_and_hold_no_slot(sim, ctx, tenant):
    sim.task(tenant, dependencies=RICH)
    sim.task(tenant, "twin", dependencies=RICH)
    waiting = [sim.ask(tenant, task) for task in ("report", "report", "twin")]
    assert (len(builds_of(ctx, tenant)), sim.running()) == (1, [])

    install(ctx, tenant)
    for run in waiting:
        sim.ask_again(tenant, run)
    assert (len(builds_of(ctx, tenant)), sim.running()) == (1, waiting)


def test_a_failed_build_fails_its_runs_unbilled_and_the_next_run_tries_again(
    sim, ctx, operator, tenant
):
    sim.task(tenant, dependencies=RICH, retries=3)
    run, [build] = sim.ask(tenant), builds_of(ctx, tenant)
    builds.conclude(ctx, Conclusion(build.id, "the index is down."))
    sim.ask_again(tenant, run)
    assert (sim[run].status, sim[run].reason) == (Status.FAILED, Reason.DEPENDENCIES)
    assert "the index is down" in sim[run].message
    assert sim.billed(tenant) == (0, "0.000")
    [warning] = revisions.get(ctx, operator, tenant.name, "report")["warnings"]
    assert "the index is down" in warning

    sim.pass_time(1)
    later = sim.ask(tenant)
    install(ctx, tenant)
    sim.ask_again(tenant, later)
    assert sim.running() == [later]


def test_a_run_with_a_slot_gives_it_up_for_a_revision_that_is_not_installed(sim, ctx, tenant):
    sim.task(tenant)
    run = sim.ask(tenant)
    sim.task(tenant, dependencies=RICH)
    sim.ask_again(tenant, run)
    assert (sim[run].status, sim[run].wants_slot) == (Status.QUEUED, False)


def test_nothing_is_installed_without_approval_or_twice_at_once(sim, ctx, operator, tenant):
    draft = revisions.TaskDraft(revisions.TaskSpec(command="true", dependencies=RICH))
    revisions.apply(ctx, operator, tenant.name, {"pending": draft})
    assert sim[sim.ask(tenant, "pending")].reason is Reason.NOT_APPROVED
    assert builds_of(ctx, tenant) == []

    for name in ("first", "second"):
        sim.pass_time(1)
        sim.task(tenant, name, dependencies={"python": [name]})
    second, first = builds_of(ctx, tenant)
    stale, current = builds.place(ctx, first.id), builds.place(ctx, first.id)
    with pytest.raises(builds.MustWait):
        builds.place(ctx, second.id)
    with pytest.raises(Fenced):
        finish(ctx, stale)
    finish(ctx, current)
    revisions.remove(ctx, operator, tenant.name, "second")
    assert builds.place(ctx, second.id) is None
    assert builds_of(ctx, tenant)[0].message.startswith("No approved task")


def test_a_tier_with_a_run_limit_has_two_hours_of_building_a_day(sim, ctx, operator):
    tenant = accounts.create(ctx, operator, "small", "free")
    sim.task(tenant, dependencies=RICH)
    attempt = builds.place(ctx, builds_of(ctx, tenant)[0].id)
    sim.pass_time(builds.MAX_TIME_PER_DAY.total_seconds())
    finish(ctx, attempt)

    def update():
        sim.pass_time(1)
        return builds.place(ctx, packages.update(ctx, operator, "small", "report")["build"]["id"])

    assert update() is None
    assert "try again tomorrow" in builds_of(ctx, tenant)[0].message
    sim.pass_time(24 * 3600)
    assert update()


@on_both_databases
def test_an_environment_is_storage_until_nothing_uses_it(sim, ctx, operator, tenant):
    def stored_after_prune():
        prune.prune(ctx, operator, tenant.name, None, timedelta())
        assert verify.verify(ctx, operator, tenant.name)["ok"]
        with ctx.db.read() as tx:
            return storage_use.stored_bytes(tx, tenant.id) // SIZE

    sim.task(tenant, dependencies=RICH)
    install(ctx, tenant)
    assert stored_after_prune() == 1

    sim.pass_time(1)
    packages.update(ctx, operator, tenant.name, "report")
    run = sim.ask(tenant)
    assert sim.running() == [run]  # It has the old versions meanwhile.
    sim.finish(run)
    install(ctx, tenant, "2")
    [change] = packages.get(ctx, operator, tenant.name, "report")["build"]["changes"]
    assert (change["before"], change["after"], stored_after_prune()) == ("1", "2", 1)

    sim.task(tenant)
    assert stored_after_prune() == 0
    sim.pass_time(2 * 24 * 3600)
    unused_environments.remove_all(ctx)
    assert builds_of(ctx, tenant) == []


def test_a_lost_workflow_is_started_and_a_terminated_one_fails_its_build(
    sim, ctx, tenant, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(requests, "start_workflow", lambda ctx, build: None)
        sim.task(tenant, dependencies=RICH)
    builds.reconcile(ctx)
    name = f"{tenant.name}:report:dependencies-{builds_of(ctx, tenant)[0].id}"
    ctx.temporal.call(lambda client: client.get_workflow_handle(name).terminate())
    builds.reconcile(ctx)
    assert "ended in Temporal (terminated)" in builds_of(ctx, tenant)[0].message
