"""What is sent to a billing system, and what its answers mean."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, Literal
from urllib.parse import quote, urlencode, urljoin

from midwatch.model.billing.ledger import Amounts, Event
from midwatch.model.errors import Invalid

Format = Literal["cloudevents", "stripe"]

WORKFLOW = "PushLedger"
ACTIVITY = "push_events"
WHOLE_EVENT = ""  # The meter of a request that carries a whole event.

# Stripe takes whole numbers only, hence the small units. A fraction of one is not charged.
METERS: dict[str, Callable[[Amounts], int]] = {
    "runs": lambda used: used.runs,
    "sandbox_milliseconds": lambda used: used.sandbox_ms,
    "mib_milliseconds": lambda used: int(used.gib_seconds * 1024 * 1000),
    "storage_byte_days": lambda used: used.peak_storage_bytes,
    "egress_bytes": lambda used: used.egress_bytes,
    "input_tokens": lambda used: used.input_tokens,
    "output_tokens": lambda used: used.output_tokens,
    "model_microdollars": lambda used: int(used.model_cost * 10**6),
    "shared_model_microdollars": lambda used: int(used.shared_model_cost * 10**6),
}

# Stripe drops a repeated identifier for 24 hours. One hour is left as a margin for clock skew.
_STRIPE_DEDUPLICATION_WINDOW = timedelta(hours=23)
_MAX_RETRY_AFTER = timedelta(hours=1)


class ExportResult(Enum):
    ACCEPTED = auto()
    REFUSED = auto()  # This request is invalid, so retrying it would not help.
    RETRY = auto()  # It was not accepted, for a reason that would stop any request.
    UNKNOWN = auto()  # It may have been accepted.


class CustomerCheck(Enum):
    FOUND = auto()
    MISSING = auto()
    RETRY = auto()
    NOT_ALLOWED = auto()  # The key, or a proxy in front of Stripe, only lets events be sent.


@dataclass(frozen=True)
class ExportRequest:
    """One request that is still to be made."""

    event: Event
    meter: str
    customer: str
    tries: int = 0
    in_doubt_since: datetime | None = None  # When it was first sent without a clear answer.
    refusal: str | None = None  # Why it is set aside until the operator says to send it again.
    suffix: str = ""  # Appended to the id when the event is resent.

    @property
    def id(self) -> str:
        return f"{self.event.id}-{self.meter}{self.suffix}" if self.meter else self.event.id


def check_meters(names: Iterable[str]) -> None:
    for name in names:
        if name not in METERS:
            raise Invalid(f"MIDWATCH_BILLING_METERS names {name!r}; use only {', '.join(METERS)}.")


def requests_for(event: Event, form: Format, meters: Iterable[str]) -> list[ExportRequest]:
    if form == "cloudevents":
        return [ExportRequest(event, WHOLE_EVENT, event.tenant)]
    if event.billing_id is None:
        return []
    counted = [meter for meter in dict.fromkeys(meters) if METERS[meter](event.amounts)]
    return [ExportRequest(event, meter, event.billing_id) for meter in counted]


def requests_to_resend(event: Event, customer: str, meters: Iterable[str]) -> list[ExportRequest]:
    """These get new ids, since Stripe may remember the id of an event that it did not count.

    The id depends only on the customer, so Stripe drops a repeat of the same resend.
    """
    suffix = f"-{hashlib.sha256(customer.encode()).hexdigest()[:8]}"
    requests = requests_for(replace(event, billing_id=customer), "stripe", meters)
    return [replace(request, suffix=suffix) for request in requests]


def customer_url(events_url: str, customer: str) -> str:
    """From .../v1/billing/meter_events to .../v1/customers/ID."""
    return urljoin(events_url.rstrip("/"), f"../customers/{quote(customer, safe='')}")


def classify_customer(customer: str, status: int, body: str) -> CustomerCheck:
    if status in (401, 429, 500, 502, 503, 504):
        return CustomerCheck.RETRY
    match _json_or_none(body):
        case {"deleted": True} | {"error": {"code": "resource_missing"}}:
            return CustomerCheck.MISSING
        case {"id": found} if found == customer:
            return CustomerCheck.FOUND
    return CustomerCheck.NOT_ALLOWED


def encode(request: ExportRequest) -> tuple[str, str]:
    """The request's media type and body. They are identical on every retry."""
    if request.meter == WHOLE_EVENT:
        return "application/cloudevents+json", json.dumps(request.event.as_cloud_event())
    form = {
        "event_name": f"midwatch_{request.meter}",
        "identifier": request.id,
        "timestamp": int(request.event.time.timestamp()),
        "payload[stripe_customer_id]": request.customer,
        "payload[value]": METERS[request.meter](request.event.amounts),
    }
    return "application/x-www-form-urlencoded", urlencode(form)


def classify(request: ExportRequest, status: int, body: str) -> ExportResult:
    # Stripe answers a repeat with a 400 that has no code of its own, only this text.
    if 200 <= status < 300 or f"already exists with identifier {request.id}" in body:
        return ExportResult.ACCEPTED
    if status in (400, 402, 413, 422):
        return ExportResult.REFUSED
    return ExportResult.UNKNOWN if status >= 500 else ExportResult.RETRY


def could_count_twice(request: ExportRequest, now: datetime) -> bool:
    since = request.in_doubt_since
    return (
        request.meter != WHOLE_EVENT
        and since is not None
        and now - since > _STRIPE_DEDUPLICATION_WINDOW
    )


def parse_retry_after(retry_after: str, now: datetime) -> timedelta | None:
    """Read a Retry-After header, which holds seconds or a date."""
    try:
        if retry_after.isdecimal():
            wait = timedelta(seconds=int(retry_after))
        else:
            wait = parsedate_to_datetime(retry_after) - now
    except (ValueError, TypeError, OverflowError):
        return None
    return min(max(wait, timedelta(seconds=1)), _MAX_RETRY_AFTER)


def _json_or_none(body: str) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return None
