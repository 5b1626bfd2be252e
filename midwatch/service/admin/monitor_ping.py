"""The ping whose absence tells an outside monitor that nothing is being scheduled."""

from datetime import timedelta

import httpx
import structlog

from midwatch.model.errors import Unavailable
from midwatch.records import schedules
from midwatch.records.schedules import windows
from midwatch.service.context import Context

_BEHIND = timedelta(minutes=2)

_log = structlog.get_logger()


def ping(ctx: Context) -> None:
    """Fetch the heartbeat URL, if there is one and scheduling is healthy."""
    if ctx.settings.heartbeat_url is None:
        return
    if trouble := _trouble(ctx):
        _log.warning("heartbeat withheld", cause=trouble)
        return
    try:
        url = ctx.settings.heartbeat_url.get_secret_value()
        httpx.get(url, timeout=10, follow_redirects=True).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Its message would quote the URL, with which anyone could feign health.
        _log.warning("heartbeat not delivered", cause=type(error).__name__)


def _trouble(ctx: Context) -> str | None:
    try:
        with ctx.db.read() as tx:
            if schedules.windows_where(tx, windows.c.cursor < ctx.now() - _BEHIND, limit=1):
                return "A due time has passed without a record."
        if not ctx.temporal.call(lambda client: client.service_client.check_health(), timeout=10):
            return "Temporal says that it is not serving."
    except Unavailable as error:
        return str(error)
    return None
