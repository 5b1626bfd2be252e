"""Puts runs through the quota and the ledger, with no workflow and no sandbox."""

from midwatch.model.runs.run import Status
from midwatch.model.units import MiB
from midwatch.records import runs, tenants
from midwatch.service.billing import ledger, quota


def admit(ctx, tenant, task="report", now=None, memory=512 * MiB):
    with ctx.db.write(tenant.id) as tx:
        tenant, now = tenants.get(tx, tenant.id), now or ctx.now()
        return runs.insert(
            tx,
            tenant_id=tenant.id,
            task=task,
            workspace="default",
            trigger="api",
            actor="test",
            status=Status.RUNNING,
            queued_at=now,
            admitted_at=quota.reserve(ctx, tx, tenant, now),
            tier=tenant.tier,
            memory=memory,
        )


def settle_in(ctx, tx, run, **columns):
    ended = {"status": Status.SUCCEEDED, "started_at": run.admitted_at, "finished_at": ctx.now()}
    run = runs.update(tx, run.id, **ended | columns)
    ledger.bill(ctx, tx, tenants.get(tx, run.tenant_id), run)
    return run


def settle(ctx, run, **columns):
    with ctx.db.write(run.tenant_id) as tx:
        return settle_in(ctx, tx, run, **columns)


def finished(ctx, tenant, task="report", **columns):
    return settle(ctx, admit(ctx, tenant, task), **columns)
