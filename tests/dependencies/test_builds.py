"""The states of builds, and of the runs that wait for them. No installer runs here."""

import os
from datetime import timedelta

import pytest
from temporalio.client import WorkflowExecutionStatus

from midwatch.model.dependencies.activity_io import Conclusion
from midwatch.model.errors import Fenced
from midwatch.model.files.entry import Kind
from midwatch.model.files.tree import EMPTY, Node
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.runs.run import Reason, Status
from midwatch.records import environments, retention, storage_use
from midwatch.service.admin import health
from midwatch.service.dependencies import builds, packages
from midwatch.service.environments import requests
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import prune, skills, unused_environments, verify
from midwatch.service.workspaces.store import Store
from tests.retention.stored import new_skill
from tests.support.clock import Clock
from tests.support.hosts import beat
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


def test_a_build_that_ended_after_the_backup_was_made_is_made_again(sim, ctx, tenant, monkeypatch):
    sim.task(tenant, dependencies=RICH)
    run = sim.ask(tenant)
    sim.pass_time(1)
    with monkeypatch.context() as patch:
        patch.setattr(builds, "_workflow_status", lambda *_: WorkflowExecutionStatus.COMPLETED)
        builds.reconcile(ctx)
    sim.ask_again(tenant, run)
    assert sim[run].status is Status.QUEUED
    install(ctx, tenant)
    sim.ask_again(tenant, run)
    assert sim.running() == [run]


@on_both_databases
def test_a_build_keeps_the_revision_and_the_skill_that_it_reads(sim, ctx, operator, tenant):
    for _ in range(2):
        spec = revisions.TaskSpec(command="true", dependencies=RICH)
        draft = revisions.TaskDraft(spec, new_skill(10))
        [view] = revisions.apply(ctx, operator, tenant.name, {"report": draft})
        revisions.approve(ctx, operator, tenant.name, "report", view["digest"])
    sim.pass_time(1)

    def unused():
        with ctx.db.read() as tx:
            old = retention.unused_revisions(tx, tenant.id, ctx.now())
        return len(old), skills.remove_unused(ctx, tenant.id, ctx.now())

    assert unused() == (0, 0)
    install(ctx, tenant)
    assert unused() == (1, 1)


@on_both_databases
def test_a_stuck_build_is_a_fault_and_waiting_for_one_that_works_is_not(sim, ctx, operator, tenant):
    def faults_after(minutes):
        sim.pass_time(60 * minutes)
        return {fault.check: fault.finding.tenant_ids for fault in health.examine(ctx).faults}

    stuck = {"builds": {tenant.id}}
    sim.task(tenant, dependencies=RICH)
    sim.ask(tenant)
    assert (faults_after(1), faults_after(2)) == ({}, stuck), "no worker takes its workflow"

    first = builds.place(ctx, builds_of(ctx, tenant)[0].id)
    sim.task(tenant, "second", dependencies={"python": ["other"]})
    assert faults_after(19) == {}, "one installs, and the other waits its turn"
    beat(ctx, "spare")
    beat(ctx, fault="dockerd hangs.")
    assert health.examine(ctx).fault("builds")
    assert faults_after(12) == stuck, "it is far past its time limit"
    finish(ctx, first)
    assert (faults_after(0), faults_after(1)) == ({}, stuck)

    for name in ("one", "two"):
        sim.task(other := accounts.create(ctx, operator, name, "power"), dependencies=RICH)
        builds.place(ctx, builds_of(ctx, other)[0].id)
    assert faults_after(10) == {}, "the host is busy with other tenants' builds"
