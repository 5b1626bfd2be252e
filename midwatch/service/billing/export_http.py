"""Takes parcels to the billing system, and reports what became of each."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import httpx

from midwatch.model.billing.export import ExportRequest, ExportResult, encode, judge, wait_asked
from midwatch.model.text.escape import visible
from midwatch.service.context import Context

_AT_ONCE = 8
_REQUEST_SECONDS = 20
_ROUND_SECONDS = 20
_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL)


@dataclass(frozen=True)
class ExportReply:
    verdict: ExportResult
    why: str
    wait: timedelta | None = None


def deliver(ctx: Context, parcels: list[ExportRequest]) -> dict[str, ExportReply]:
    """Receipts by parcel id. A parcel that has none was not sent."""
    # Stripe allows one call at a time for each customer and meter.
    lanes: dict[tuple[str, str], list[ExportRequest]] = defaultdict(list)
    for parcel in parcels:
        lanes[parcel.customer, parcel.meter].append(parcel)
    receipts: dict[str, ExportReply] = {}
    halt, deadline = threading.Event(), time.monotonic() + _ROUND_SECONDS

    def work(lane: list[ExportRequest]) -> None:
        for parcel in lane:
            if halt.is_set() or time.monotonic() > deadline:
                return
            receipt = receipts[parcel.id] = _send(ctx, http, parcel)
            if receipt.verdict is ExportResult.LATER:
                halt.set()
            elif receipt.verdict is ExportResult.UNKNOWN:
                return

    with httpx.Client(timeout=_REQUEST_SECONDS) as http, ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(work, lanes.values()))
    return receipts


def _send(ctx: Context, http: httpx.Client, parcel: ExportRequest) -> ExportReply:
    media_type, body = encode(parcel)
    secret = ctx.settings.billing_key
    key = secret.get_secret_value().strip() if secret else None
    headers = {"Content-Type": media_type} | ({"Authorization": f"Bearer {key}"} if key else {})
    try:
        response = http.post(str(ctx.settings.billing_url), content=body, headers=headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Only the error's kind: its text may quote a header, and this goes into a Temporal history.
        verdict = ExportResult.LATER if isinstance(error, _NOT_SENT) else ExportResult.UNKNOWN
        return ExportReply(verdict, f"no answer ({type(error).__name__})")
    said = response.text.replace(key, "[key]") if key else response.text
    return ExportReply(
        judge(parcel, response.status_code, response.text),
        f"HTTP {response.status_code} {visible(' '.join(said.split())[:300])}".strip(),
        wait_asked(response.headers.get("Retry-After", ""), ctx.now()),
    )
