"""What a worker does by the clock. Each chore is safe on several workers at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import structlog

from midwatch.model.errors import MidwatchError
from midwatch.records import tenants
from midwatch.service import (
    billing,
    control,
    delivery,
    gates,
    heartbeat,
    meter,
    schedules,
    slots,
    steps,
    sweep,
    trail,
    versions,
)
from midwatch.service.host import LocalHost
from midwatch.worker.pool import Pool
from midwatch.worker.presence import Presence
from midwatch.worker.reaper import Reaper

_log = structlog.get_logger()

_WARM_AHEAD = timedelta(seconds=45)


@contextmanager
def doing_chores(host: LocalHost, pool: Pool, presence: Presence, reaper: Reaper) -> Iterator[None]:
    site = host.site
    chores: dict[str, tuple[float, Callable[[], object]]] = {
        "heartbeat": (slots.HEARTBEAT.total_seconds(), presence.beat),
        "abandoned runs": (5, reaper.end_abandoned_runs),
        "stray sandboxes": (5, reaper.remove_sandboxes),
        "stranded runs": (30, partial(slots.wake_stranded, site)),
        "gates": (2, partial(gates.remind_and_expire, site)),
        "pauses": (2, partial(control.end_long_pauses, site)),
        "due times": (5, partial(sweep.sweep, site)),
        "alarms": (30, partial(sweep.patrol, site)),
        "notices": (1, partial(delivery.deliver, site)),
        "heartbeat URL": (60, partial(heartbeat.ping, site)),
        "version markers": (60, partial(versions.repair_markers, site)),
        "storage meter": (60, partial(meter.read_storage, site)),
        "billing push": (10, partial(billing.start_push, site)),
        "audit anchors": (10, partial(trail.anchor, site)),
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


def warm(host: LocalHost, pool: Pool) -> None:
    due = schedules.due_soon(host.site, _WARM_AHEAD)
    with host.site.db.read() as tx:
        tiers = [tenants.get(tx, tenant_id).tier for tenant_id, _ in due]
    pool.expect(
        steps.shape_of(host, spec, tier) for (_, spec), tier in zip(due, tiers, strict=True)
    )
