"""The monitor ping. An external monitor alerts when it stops, as scheduling is then down."""

from datetime import timedelta

import httpx
import structlog

from midwatch.model.errors import Unavailable
from midwatch.records import schedules
from midwatch.service.context import Context

_MAX_LAG = timedelta(minutes=2)

_log = structlog.get_logger()


def ping(ctx: Context) -> None:
    """Fetch MIDWATCH_HEARTBEAT_URL, if it is set and scheduling is healthy."""
    if ctx.settings.heartbeat_url is None:
        return
    if problem := _problem(ctx):
        _log.warning("monitor ping withheld", cause=problem)
        return
    try:
        url = ctx.settings.heartbeat_url.get_secret_value()
        httpx.get(url, timeout=10, follow_redirects=True).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The error's message would quote the URL, with which anyone could send a false ping.
        _log.warning("monitor ping not delivered", cause=type(error).__name__)


def _problem(ctx: Context) -> str | None:
    try:
        with ctx.db.read() as tx:
            if schedules.overdue_windows(tx, ctx.now() - _MAX_LAG, limit=1):
                return "A due time has passed without a record."
        if not ctx.temporal.call(lambda client: client.service_client.check_health(), timeout=10):
            return "Temporal says that it is not serving."
    except Unavailable as error:
        return str(error)
    return None
