"""Sends export requests to the billing system over HTTP, and returns the result of each."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import httpx

from midwatch.model.billing import export
from midwatch.model.billing.export import ExportRequest, ExportResult
from midwatch.model.text.escape import visible
from midwatch.service.context import Context

_THREADS = 8
_HTTP_TIMEOUT_SECONDS = 20
_BATCH_TIMEOUT_SECONDS = 20
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL)


@dataclass(frozen=True)
class ExportReply:
    result: ExportResult
    why: str
    retry_after: timedelta | None = None


def deliver(ctx: Context, requests: list[ExportRequest]) -> dict[str, ExportReply]:
    """The replies by request id. A request that has none was not sent."""
    # Stripe allows one call at a time for each customer and meter.
    queues: dict[tuple[str, str], list[ExportRequest]] = defaultdict(list)
    for request in requests:
        queues[request.customer, request.meter].append(request)
    replies: dict[str, ExportReply] = {}
    halt, deadline = threading.Event(), time.monotonic() + _BATCH_TIMEOUT_SECONDS

    def work(queue: list[ExportRequest]) -> None:
        for request in queue:
            if halt.is_set() or time.monotonic() > deadline:
                return
            reply = replies[request.id] = _send(ctx, http, request)
            if reply.result is ExportResult.RETRY:
                halt.set()
            elif reply.result is ExportResult.UNKNOWN:
                return

    with httpx.Client(timeout=_HTTP_TIMEOUT_SECONDS) as http, ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, queues.values()))
    return replies


def _send(ctx: Context, http: httpx.Client, request: ExportRequest) -> ExportReply:
    media_type, body = export.encode(request)
    secret = ctx.settings.billing_key
    key = secret.get_secret_value().strip() if secret else None
    headers = {"Content-Type": media_type} | ({"Authorization": f"Bearer {key}"} if key else {})
    try:
        response = http.post(str(ctx.settings.billing_url), content=body, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Only the error's kind: its text may quote a header, and this goes into a Temporal history.
        result = ExportResult.RETRY if isinstance(error, _NOT_SENT) else ExportResult.UNKNOWN
        return ExportReply(result, f"no answer ({type(error).__name__})")
    redacted = response.text.replace(key, "[key]") if key else response.text
    return ExportReply(
        export.classify(request, response.status_code, response.text),
        f"HTTP {response.status_code} {visible(' '.join(redacted.split())[:300])}".strip(),
        export.parse_retry_after(response.headers.get("Retry-After", ""), ctx.now()),
    )
