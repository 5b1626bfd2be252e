"""Sends export requests to the billing system over HTTP, and returns the result of each."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta

import httpx

from midwatch.model.billing import export
from midwatch.model.billing.export import CustomerCheck, ExportRequest, ExportResult
from midwatch.model.text.escape import visible
from midwatch.service.context import Context

_THREADS = 8
_HTTP_TIMEOUT_SECONDS = 20
_BATCH_TIMEOUT_SECONDS = 20
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL)
# The customers' URLs that this process need not look up again, as Stripe limits reads per month.
_looked_up: set[str] = set()


@dataclass(frozen=True)
class ExportReply:
    result: ExportResult
    why: str
    retry_after: timedelta | None = None
    unchecked: bool = False  # Stripe would not say whether it has the customer.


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
            reply = replies[request.id] = _check_and_send(ctx, http, request)
            if reply.result is ExportResult.RETRY:
                halt.set()
            elif reply.result is ExportResult.UNKNOWN:
                return

    with httpx.Client(timeout=_HTTP_TIMEOUT_SECONDS) as http, ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, queues.values()))
    return replies


def _check_and_send(ctx: Context, http: httpx.Client, request: ExportRequest) -> ExportReply:
    """Stripe accepts an event for any customer id, and rejects it later, so look that up first."""
    url = export.customer_url(str(ctx.settings.billing_url), request.customer)
    if request.meter == export.WHOLE_EVENT or url in _looked_up:
        return _send(ctx, http, request)
    try:
        response = http.get(url, headers=_authorization(ctx))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return _no_answer(ExportResult.RETRY, error)
    check = export.classify_customer(request.customer, response.status_code, response.text)
    if check is CustomerCheck.RETRY:
        return _reply(ctx, ExportResult.RETRY, response)
    if check is CustomerCheck.MISSING:
        why = (
            f"Stripe has no customer {visible(request.customer)}; correct it with `midwatch tenant "
            f"set-billing-id {request.event.tenant} ID`, then run `midwatch billing retry`"
        )
        return ExportReply(ExportResult.REFUSED, why)
    _looked_up.add(url)
    return replace(_send(ctx, http, request), unchecked=check is CustomerCheck.NOT_ALLOWED)


def _send(ctx: Context, http: httpx.Client, request: ExportRequest) -> ExportReply:
    media_type, body = export.encode(request)
    headers = {"Content-Type": media_type} | _authorization(ctx)
    try:
        response = http.post(str(ctx.settings.billing_url), content=body, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        result = ExportResult.RETRY if isinstance(error, _NOT_SENT) else ExportResult.UNKNOWN
        return _no_answer(result, error)
    return _reply(ctx, export.classify(request, response.status_code, response.text), response)


def _no_answer(result: ExportResult, error: Exception) -> ExportReply:
    # Only the error's kind: its text may quote a header, and this goes into a Temporal history.
    return ExportReply(result, f"no answer ({type(error).__name__})")


def _reply(ctx: Context, result: ExportResult, response: httpx.Response) -> ExportReply:
    redacted = response.text.replace(key, "[key]") if (key := _key(ctx)) else response.text
    return ExportReply(
        result,
        f"HTTP {response.status_code} {visible(' '.join(redacted.split())[:300])}".strip(),
        export.parse_retry_after(response.headers.get("Retry-After", ""), ctx.now()),
    )


def _authorization(ctx: Context) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if (key := _key(ctx)) else {}


def _key(ctx: Context) -> str | None:
    secret = ctx.settings.billing_key
    return secret.get_secret_value().strip() if secret else None
