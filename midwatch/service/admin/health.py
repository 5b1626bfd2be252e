"""Whether the services behind an installation respond, and how much work is queued."""

from collections.abc import Callable
from dataclasses import dataclass

from midwatch.model.errors import MidwatchError, Unavailable
from midwatch.model.runs.run import OPEN, Status
from midwatch.records import hosts, run_stats
from midwatch.service.context import Context

_TEMPORAL_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Load:
    runs: dict[Status, int]
    longest_wait: float
    hosts: int


def faults(ctx: Context) -> dict[str, str | None]:
    """For each service, what is wrong with it."""
    return {
        "records": _fault(lambda: _probe_records(ctx)),
        "s3": _fault(lambda: next(ctx.bucket.list("health"), None)),
        "temporal": _fault(lambda: _probe_temporal(ctx)),
    }


def load(ctx: Context) -> Load:
    now = ctx.now()
    with ctx.db.read() as tx:
        counts, oldest = run_stats.open_by_status(tx), run_stats.oldest_queued(tx)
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


def _probe_records(ctx: Context) -> None:
    with ctx.db.read():
        pass  # Taking a connection makes a round trip: the pool connects or pings.


def _probe_temporal(ctx: Context) -> None:
    if not ctx.temporal.call(lambda c: c.service_client.check_health(), _TEMPORAL_TIMEOUT_SECONDS):
        raise Unavailable("Temporal answers, but does not serve yet; wait, or see its log.")
