"""What is sent to a billing system, and what its answers mean."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Literal
from urllib.parse import urlencode

from midwatch.model.billing.ledger import Amounts, Event
from midwatch.model.errors import Invalid

Format = Literal["cloudevents", "stripe"]

WORKFLOW = "PushLedger"
STEP = "push_events"
WHOLE = ""  # The meter of a parcel that carries a whole event.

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

# Stripe knows a repeated identifier for 24 hours. The last hour is left for slow clocks.
_STRIPE_REMEMBERS = timedelta(hours=23)
_LONGEST_WAIT = timedelta(hours=1)


class ExportResult(Enum):
    TAKEN = auto()
    REFUSED = auto()  # There is a fault in this parcel, and sending it again would not help.
    LATER = auto()  # It was not taken, for a cause that would stop any parcel.
    UNKNOWN = auto()  # It may have been taken.


@dataclass(frozen=True)
class ExportRequest:
    """One request that is still to be made."""

    event: Event
    meter: str
    customer: str
    tries: int = 0
    in_doubt_since: datetime | None = None  # When it was first sent without a clear answer.
    refusal: str | None = None  # Why it is set aside until the operator says to send it again.

    @property
    def id(self) -> str:
        return f"{self.event.id}-{self.meter}" if self.meter else self.event.id


def check_meters(names: Iterable[str]) -> None:
    for name in names:
        if name not in METERS:
            raise Invalid(f"MIDWATCH_BILLING_METERS names {name!r}; use only {', '.join(METERS)}.")


def parcels_of(event: Event, form: Format, meters: Iterable[str]) -> list[ExportRequest]:
    if form == "cloudevents":
        return [ExportRequest(event, WHOLE, event.tenant)]
    if event.billing_id is None:
        return []
    counted = [meter for meter in dict.fromkeys(meters) if METERS[meter](event.amounts)]
    return [ExportRequest(event, meter, event.billing_id) for meter in counted]


def encode(parcel: ExportRequest) -> tuple[str, str]:
    """The request's media type and body. They are the same however often it is sent."""
    if parcel.meter == WHOLE:
        return "application/cloudevents+json", json.dumps(parcel.event.as_cloud_event())
    form = {
        "event_name": f"midwatch_{parcel.meter}",
        "identifier": parcel.id,
        "timestamp": int(parcel.event.time.timestamp()),
        "payload[stripe_customer_id]": parcel.customer,
        "payload[value]": METERS[parcel.meter](parcel.event.amounts),
    }
    return "application/x-www-form-urlencoded", urlencode(form)


def judge(parcel: ExportRequest, status: int, body: str) -> ExportResult:
    # Stripe answers a repeat with a 400 that has no code of its own, only these words.
    if 200 <= status < 300 or f"already exists with identifier {parcel.id}" in body:
        return ExportResult.TAKEN
    if status in (400, 402, 413, 422):
        return ExportResult.REFUSED
    return ExportResult.UNKNOWN if status >= 500 else ExportResult.LATER


def could_count_twice(parcel: ExportRequest, now: datetime) -> bool:
    since = parcel.in_doubt_since
    return parcel.meter != WHOLE and since is not None and now - since > _STRIPE_REMEMBERS


def wait_asked(retry_after: str, now: datetime) -> timedelta | None:
    """Read a Retry-After header, which holds seconds or a date."""
    try:
        if retry_after.isdecimal():
            wait = timedelta(seconds=int(retry_after))
        else:
            wait = parsedate_to_datetime(retry_after) - now
    except (ValueError, TypeError, OverflowError):
        return None
    return min(max(wait, timedelta(seconds=1)), _LONGEST_WAIT)
