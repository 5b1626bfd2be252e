"""What a worker does by the clock. Each chore is safe on several workers at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import structlog

from midwatch.model.errors import MidwatchError
from midwatch.records import tenants
from midwatch.service.admin import monitor_ping
from midwatch.service.attempts import steps
from midwatch.service.attempts.executor import Executor
from midwatch.service.audit import verification
from midwatch.service.billing import export, storage_meter
from midwatch.service.notifications import delivery
from midwatch.service.runs import catch_up, control, gates, scheduler
from midwatch.service.schedules import schedule_state
from midwatch.service.workspaces import commit
from midwatch.worker.host_heartbeat import HostHeartbeat
from midwatch.worker.pool import Pool
from midwatch.worker.reaper import Reaper

_log = structlog.get_logger()

_WARM_AHEAD = timedelta(seconds=45)


@contextmanager
def doing_chores(
    host: Executor, pool: Pool, presence: HostHeartbeat, reaper: Reaper
) -> Iterator[None]:
    ctx = host.ctx
    chores: dict[str, tuple[float, Callable[[], object]]] = {
        "heartbeat": (scheduler.HOST_HEARTBEAT.total_seconds(), presence.beat),
        "abandoned runs": (5, reaper.end_abandoned_runs),
        "stray sandboxes": (5, reaper.remove_sandboxes),
        "stranded runs": (30, partial(scheduler.wake_stranded, ctx)),
        "gates": (2, partial(gates.remind_and_expire, ctx)),
        "pauses": (2, partial(control.end_long_pauses, ctx)),
        "due times": (5, partial(catch_up.catch_up, ctx)),
        "alarms": (30, partial(catch_up.reconcile_schedules, ctx)),
        "notices": (1, partial(delivery.deliver, ctx)),
        "heartbeat URL": (60, partial(monitor_ping.ping, ctx)),
        "version markers": (60, partial(commit.repair_markers, ctx)),
        "storage meter": (60, partial(storage_meter.read_storage, ctx)),
        "billing push": (10, partial(export.start_push, ctx)),
        "audit anchors": (10, partial(verification.anchor, ctx)),
        "warming": (15, partial(warm, host, pool)),
    }
    over = threading.Event()
    # A thread each, so that one that waits for a dead service holds up no other.
    for name, (seconds, chore) in chores.items():
        threading.Thread(target=_repeat, args=(name, seconds, chore, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _repeat(name: str, seconds: float, chore: Callable[[], object], over: threading.Event) -> None:
    while not over.is_set():
        try:
            chore()
        except MidwatchError as error:
            _log.warning("chore failed", chore=name, error=str(error))
        except Exception:
            _log.exception("chore failed", chore=name)
        over.wait(seconds)


def warm(host: Executor, pool: Pool) -> None:
    due = schedule_state.due_soon(host.ctx, _WARM_AHEAD)
    with host.ctx.db.read() as tx:
        tiers = [tenants.get(tx, tenant_id).tier for tenant_id, _ in due]
    pool.expect(
        steps.sandbox_spec(host, spec, tier) for (_, spec), tier in zip(due, tiers, strict=True)
    )
