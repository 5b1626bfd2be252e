"""The periodic job that applies each tier's `keep_runs` and `keep_versions`.

Each transaction is short and checks again what it removes, so several workers can run it at once.
"""

from datetime import datetime, timedelta

from midwatch.model.access import Tenant
from midwatch.model.billing.months import month_of
from midwatch.model.units import format_duration
from midwatch.records import backfills, logs, model_calls, retention, tenants, triggers
from midwatch.service.audit import audit_log, trimming
from midwatch.service.background import isolated
from midwatch.service.batches import BATCH, batches, paced_write
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.workspaces import skills
from midwatch.service.workspaces.deletion import delete_unused
from midwatch.service.workspaces.prune import (
    EVENT_BYTES_PER_TRANSACTION,
    SEGMENTS_PER_TRANSACTION,
    OldFiles,
)
from midwatch.service.workspaces.sweep import sweep

# A sweep reads all of a tenant's trees, so the next one waits this many times as long as it took.
_SWEEP_PAUSE_FACTOR = 50
_SWEEP_RETRY = timedelta(minutes=30)
_CALLS_PER_TRANSACTION = 10_000


def remove_expired(ctx: Context) -> None:
    with ctx.db.read() as tx:
        everyone = tenants.every(tx)
    for tenant in everyone:
        for step in (_expire_runs, _expire_versions, _free_space):
            with isolated(tenant_id=tenant.id):
                step(ctx, tenant)


def _expire_runs(ctx: Context, tenant: Tenant) -> None:
    tier = tiers.find(ctx, tenant.tier)
    if tier is None or tier.keep_runs is None:
        return
    cutoff = ctx.now() - tier.keep_runs
    with ctx.db.write(tenant.id) as tx:
        backfills.remove_ended(tx, tenant.id, cutoff)  # First, since a backfill keeps its runs.
        model_calls.remove_spend_before(tx, tenant.id, month_of(cutoff))
    while _has_expired_run(ctx, tenant.id, cutoff):
        _remove_some_runs(ctx, tenant.id, cutoff, tier.keep_runs)
    done = False
    while not done:
        with paced_write(ctx, tenant.id) as tx:
            done = retention.remove_delivery_ids(tx, tenant.id, cutoff, 5 * BATCH)
    _remove_revisions(ctx, tenant.id, cutoff)
    skills.remove_unused(ctx, tenant.id, cutoff)
    trimming.trim(ctx, tenant.id, cutoff)


def _has_expired_run(ctx: Context, tenant_id: str, cutoff: datetime) -> bool:
    with ctx.db.read() as tx:
        return bool(retention.expired_runs(tx, tenant_id, cutoff, limit=1))


def _remove_some_runs(ctx: Context, tenant_id: str, cutoff: datetime, keep: timedelta) -> None:
    with paced_write(ctx, tenant_id) as tx:
        expired = retention.expired_runs(tx, tenant_id, cutoff, BATCH)
        run_ids = [run.id for run in expired]
        if (
            expired
            and logs.remove_some(tx, tenant_id, run_ids, SEGMENTS_PER_TRANSACTION)
            and triggers.remove_some_events(tx, run_ids, EVENT_BYTES_PER_TRANSACTION)
            and model_calls.remove_some(tx, run_ids, _CALLS_PER_TRANSACTION)
        ):
            retention.remove_runs(tx, tenant_id, expired)
            retention.remove_one_offs(tx, tenant_id, {run.task for run in expired}, cutoff)
            retention.request_sweep(tx, tenant_id)
            detail = {"runs": len(expired), "keep": format_duration(keep)}
            audit_log.record(ctx, tx, tenant_id, audit_log.SYSTEM, "retention.runs", detail)


def _remove_revisions(ctx: Context, tenant_id: str, cutoff: datetime) -> None:
    now = ctx.now()
    with ctx.db.read() as tx:
        unused = retention.unused_revisions(tx, tenant_id, cutoff)
    for digests in batches(unused):
        with paced_write(ctx, tenant_id) as tx:
            retention.remove_revisions(tx, tenant_id, digests, now)


def _expire_versions(ctx: Context, tenant: Tenant) -> None:
    tier = tiers.find(ctx, tenant.tier)
    if tier is None or tier.keep_versions is None:
        return
    old = OldFiles.find(ctx, tenant.id, None, ctx.now() - tier.keep_versions)
    if old.version_count:
        old.audit(ctx, audit_log.SYSTEM, tier.keep_versions)
    if old.remove(ctx) or old.run_ids:
        with ctx.db.write(tenant.id) as tx:
            retention.request_sweep(tx, tenant.id)


def _free_space(ctx: Context, tenant: Tenant) -> None:
    """For every tier, since a prune leaves its objects to this while a backup is in progress."""
    if not (delete_unused(ctx, tenant.id) and (requests := _claim_sweep(ctx, tenant.id))):
        return
    began = ctx.now()
    sweep(ctx, tenant.id)
    with ctx.db.write(tenant.id) as tx:
        retention.mark_swept(tx, tenant.id, requests)
        retention.postpone_sweep(tx, tenant.id, began + (ctx.now() - began) * _SWEEP_PAUSE_FACTOR)


def _claim_sweep(ctx: Context, tenant_id: str) -> int:
    """The number of requests that this worker is to answer, or 0."""
    with ctx.db.read() as tx:
        if not retention.due_sweep_requests(tx, tenant_id, ctx.now()):
            return 0
    with ctx.db.write(tenant_id) as tx:
        if requests := retention.due_sweep_requests(tx, tenant_id, ctx.now()):
            retention.postpone_sweep(tx, tenant_id, ctx.now() + _SWEEP_RETRY)
    return requests
