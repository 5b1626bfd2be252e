"""The monitor ping. An external monitor alerts when it stops, as work has then stopped."""

import httpx
import structlog

from midwatch.service.admin import health
from midwatch.service.context import Context

_log = structlog.get_logger()


def ping(ctx: Context) -> None:
    """Fetch MIDWATCH_HEARTBEAT_URL, if it is set and work gets done."""
    if ctx.settings.heartbeat_url is None:
        return
    if stopping := [fault for fault in health.examine(ctx).faults if fault.stops_work]:
        _log.warning("monitor ping withheld", cause=stopping[0].finding.detail)
        return
    try:
        url = ctx.settings.heartbeat_url.get_secret_value()
        httpx.get(url, timeout=10, follow_redirects=True).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The error's message would quote the URL, with which anyone could send a false ping.
        _log.warning("monitor ping not delivered", cause=type(error).__name__)
