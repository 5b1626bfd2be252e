"""The ping whose absence tells an outside monitor that nothing is being scheduled."""

from datetime import timedelta

import httpx
import structlog

from midwatch.model.errors import Unavailable
from midwatch.records import schedules
from midwatch.records.schedules import spans
from midwatch.service.context import Site

_BEHIND = timedelta(minutes=2)

_log = structlog.get_logger()


def ping(site: Site) -> None:
    """Fetch the heartbeat URL, if there is one and scheduling is healthy."""
    if site.settings.heartbeat_url is None:
        return
    if trouble := _trouble(site):
        _log.warning("heartbeat withheld", cause=trouble)
        return
    try:
        url = site.settings.heartbeat_url.get_secret_value()
        httpx.get(url, timeout=10, follow_redirects=True).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Its message would quote the URL, with which anyone could feign health.
        _log.warning("heartbeat not delivered", cause=type(error).__name__)


def _trouble(site: Site) -> str | None:
    try:
        with site.db.read() as tx:
            if schedules.spans_where(tx, spans.c.cursor < site.now() - _BEHIND, limit=1):
                return "A due time has passed without a record."
        if not site.temporal.call(lambda client: client.service_client.check_health(), timeout=10):
            return "Temporal says that it is not serving."
    except Unavailable as error:
        return str(error)
    return None
