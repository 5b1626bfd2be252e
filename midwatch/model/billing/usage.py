"""Usage as the API reports it. Seconds and money are exact decimal strings."""

from typing import Literal

from typing_extensions import TypedDict

from midwatch.model.tenants import TierInfo

Grouping = Literal["month", "day", "task"]


class Quantities(TypedDict):
    runs: int
    sandbox_seconds: str
    gib_seconds: str
    peak_storage_bytes: int
    egress_bytes: int
    input_tokens: int
    output_tokens: int
    model_cost_usd: str
    shared_model_cost_usd: str


class UsageRow(Quantities):
    tenant: str
    tenant_id: str  # Tells a removed tenant from a later one of the same name.
    billing_id: str | None
    tier: str
    month: str
    day: str | None  # Set when grouped by day.
    task: str | None  # Set when grouped by task.
    final: bool
    runs_limit: int | None
    # What the quota counts against that limit: the month's runs on all tiers, and the open ones.
    # Null on a row of this month for a tier that the tenant has left.
    runs_counted: int | None
    removed: bool  # The tenant no longer exists.


class Allowance(TypedDict):
    """A tenant's tier, and how much of it is taken now. Runs that have not settled count."""

    tier: TierInfo
    month: str
    resets_at: str
    runs: int
    shared_model_cost_usd: str
    storage_bytes: int


class EventData(Quantities):
    format: int
    tenant_id: str
    billing_id: str | None
    tier: str
    task: str | None
    run: str | None


class CloudEvent(TypedDict):
    specversion: str
    id: str
    source: str
    type: str
    subject: str
    time: str
    datacontenttype: str
    data: EventData


class EventPage(TypedDict):
    events: list[CloudEvent]
    next: str  # Never null: at the end of the feed, it is where to ask again later.


class PushStatus(TypedDict):
    format: str | None  # Null if no billing system is set.
    sent: int  # Requests that the billing system took.
    waiting: int
    set_aside: int
    trouble: str | None  # The error that stopped the last push.


class SetAside(TypedDict):
    id: str
    tenant: str
    time: str
    why: str
