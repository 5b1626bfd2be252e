"""A worker's periodic jobs. Each is safe on several workers at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from midwatch.records import tenants
from midwatch.sandbox import image_cleanup
from midwatch.service.admin import alerts, backup_schedule, monitor_ping
from midwatch.service.attempts import steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import verification
from midwatch.service.background import Jobs, isolated, repeating
from midwatch.service.billing import export, storage_meter
from midwatch.service.context import Context
from midwatch.service.dependencies import builds
from midwatch.service.environments import layers
from midwatch.service.notifications import delivery
from midwatch.service.results import sending
from midwatch.service.retention import expiry
from midwatch.service.runs import (
    admission,
    backfill_progress,
    catch_up,
    control,
    gates,
    lifecycle,
    scheduler,
    workflow_outbox,
)
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import images
from midwatch.service.triggers import file_watches
from midwatch.service.workspaces import ballast, commit, skills, unused_environments
from midwatch.worker.host_heartbeat import HostHeartbeat
from midwatch.worker.pool import Pool
from midwatch.worker.reaper import Reaper

_WARM_AHEAD = timedelta(seconds=45)


@contextmanager
def periodic_jobs(
    host: Executor, pool: Pool, heartbeat: HostHeartbeat, reaper: Reaper
) -> Iterator[None]:
    ctx = host.ctx
    jobs: Jobs = {
        "host heartbeat": (scheduler.HOST_HEARTBEAT.total_seconds(), heartbeat.beat),
        "abandoned runs": (5, reaper.end_abandoned_runs),
        "orphaned sandboxes": (5, reaper.remove_sandboxes),
        "free slots": (5, partial(lifecycle.fill_slots, ctx)),
        "pending signals": (2, partial(workflow_outbox.send_pending, ctx)),
        "unplaceable runs": (30, partial(admission.wake_unplaceable, ctx)),
        "gates": (2, partial(gates.remind_and_expire, ctx)),
        "pauses": (2, partial(control.end_long_pauses, ctx)),
        "due times": (5, partial(catch_up.catch_up, ctx)),
        "schedules": (30, partial(catch_up.reconcile_schedules, ctx)),
        "backfills": (10, partial(backfill_progress.advance_all, ctx)),
        "file triggers": (1, partial(file_watches.start_runs, ctx)),
        "notifications": (1, partial(delivery.deliver, ctx)),
        "results": (1, partial(sending.send_pending, ctx)),
        "monitor ping": (60, partial(monitor_ping.ping, ctx)),
        "version markers": (60, partial(commit.repair_markers, ctx)),
        "storage meter": (60, partial(read_storage, ctx)),
        "retention": (60, partial(expiry.remove_expired, ctx)),
        "ballast": (60, partial(ballast.allocate, ctx.settings)),
        "billing push": (10, partial(export.start_push, ctx)),
        "backup schedule": (30, partial(backup_schedule.reconcile, ctx, host.id)),
        "audit anchors": (10, partial(verification.anchor, ctx)),
        "image list": (15, partial(images.report, ctx, host.id)),
        "unused images": (3600, partial(image_cleanup.remove_unused, ctx.settings)),
        "builds": (10, partial(builds.reconcile, ctx)),
        "unused environments": (60, partial(remove_environments, host)),
        "warming": (15, partial(warm, host, pool)),
    }
    with repeating(jobs | alerts.jobs(ctx, standby=True)):
        yield


def read_storage(ctx: Context) -> None:
    skills.measure(ctx)
    storage_meter.read_storage(ctx)


def remove_environments(host: Executor) -> None:
    unused_environments.remove_all(host.ctx)
    layers.remove_unused(host.ctx, host.sandboxes)


def warm(host: Executor, pool: Pool) -> None:
    specs = []
    for tenant_id, revision in schedule_state.due_soon(host.ctx, _WARM_AHEAD):
        with isolated(tenant_id=tenant_id):
            with host.ctx.db.read() as tx:
                tier = tenants.get(tx, tenant_id).tier
            if needs := steps.sandbox_needs(host, tenant_id, revision, tier):
                specs.append(needs.spec)
    pool.expect(specs)
