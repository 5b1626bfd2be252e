"""Waits that are the task's own, and so no fault of the platform."""

from midwatch.model.runs.run import Outcome, Status, Trigger
from midwatch.service.admin import health
from midwatch.service.runs import lifecycle, settlement
from tests.support.clock import Clock
from tests.support.simulator import Simulator
from tests.workspaces.driver import WorkspaceDriver


def test_a_commit_gate_and_the_run_behind_it_may_wait_for_hours(temporal, ctx, tenant):
    ctx.now = Clock()
    job = WorkspaceDriver(ctx, tenant).start(gates={"commit": "ask"})
    with ctx.db.write(tenant.id) as tx:
        lifecycle.admit(tx, job.run, ctx.now(), tenant.tier)
        lifecycle.sandbox_started(ctx, tx, job.run, "sandbox", "image")
    job.guest.write("a", b"new")
    job.sync_out()
    settlement.settle(ctx, job.attempt, Outcome(Status.SUCCEEDED))
    sim = Simulator(ctx)
    sim.task(tenant, "task")
    later = sim.arrive(tenant, "task", Trigger.WEBHOOK, waits_turn=True, has_event=True)
    sim.pass_time(6 * 3600)
    assert (sim[job.run.id].status, sim[later].behind) == (Status.WAITING, job.run.id)
    assert health.examine(ctx).faults == []
