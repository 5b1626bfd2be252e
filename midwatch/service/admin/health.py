"""Whether the services behind an installation answer, and how much work waits."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from midwatch.model.errors import MidwatchError, Unavailable
from midwatch.model.runs.run import OPEN, Status
from midwatch.records import hosts
from midwatch.records.runs import runs
from midwatch.service.context import Context

_TEMPORAL_SECONDS = 3


@dataclass(frozen=True)
class Load:
    runs: dict[Status, int]
    longest_wait: float
    hosts: int


def faults(ctx: Context) -> dict[str, str | None]:
    """For each service, what is wrong with it."""
    return {
        "records": _fault(lambda: _ask_records(ctx)),
        "s3": _fault(lambda: next(ctx.bucket.list("health"), None)),
        "temporal": _fault(lambda: _ask_temporal(ctx)),
    }


def load(ctx: Context) -> Load:
    now, is_open = ctx.now(), runs.c.status.in_(sorted(OPEN))
    by_status = sa.select(runs.c.status, sa.func.count()).where(is_open).group_by(runs.c.status)
    # A run that was asked for ahead of its time has not begun to wait.
    waiting = sa.and_(runs.c.status == Status.QUEUED, runs.c.admitted_at.is_not(None))
    with ctx.db.read() as tx:
        counts = {Status(status): count for status, count in tx.execute(by_status)}
        oldest = tx.scalar(sa.select(sa.func.min(runs.c.admitted_at)).where(waiting))
        alive = hosts.seen_since(tx, now - ctx.settings.host_grace)
    return Load(
        runs={status: counts.get(status, 0) for status in sorted(OPEN)},
        longest_wait=(now - (oldest or now)).total_seconds(),
        hosts=sum(not host.draining for host in alive),
    )


def _fault(probe: Callable[[], object]) -> str | None:
    try:
        probe()
    except MidwatchError as error:
        return str(error)
    return None


def _ask_records(ctx: Context) -> None:
    with ctx.db.read() as tx:
        tx.execute(sa.select(1))


def _ask_temporal(ctx: Context) -> None:
    if not ctx.temporal.call(lambda c: c.service_client.check_health(), _TEMPORAL_SECONDS):
        raise Unavailable("Temporal answers, but does not serve yet; wait, or see its log.")
