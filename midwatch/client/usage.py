"""Usage, and the ledger's events."""

import builtins
from datetime import datetime
from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.billing.usage import (
    Allowance,
    EventPage,
    Grouping,
    PushStatus,
    SetAside,
    UsageRow,
)
from midwatch.model.units import format_time


class Usage(Namespace):
    def list(
        self, month: str | None = None, *, by: Grouping = "month", all_tenants: bool = False
    ) -> builtins.list[UsageRow]:
        """The rows of a month such as `2027-01`; by default, of this one."""
        path = "/v1/usage" if all_tenants else self._connection.path("usage")
        return [*self._connection.pages(path, month=month, by=by)]

    def allowance(self) -> Allowance:
        """The tenant's tier, and how much of it is in use."""
        return cast(Allowance, self._call("GET", "usage", "allowance"))

    def events(self, after: str | None = None, limit: int | None = None) -> EventPage:
        """The next events. Store `next` together with your results, and pass it as `after`."""
        params = {"after": after, "limit": limit}
        return cast(EventPage, self._connection.call("GET", "/v1/usage/events", params=params))

    def push_status(self) -> PushStatus:
        """How far the ledger has been pushed to the billing system. For operators."""
        return cast(PushStatus, self._connection.call("GET", "/v1/billing"))

    def set_aside(self) -> builtins.list[SetAside]:
        """Usage that the billing system rejected, or may have accepted without confirming."""
        return [*self._connection.pages("/v1/billing/set-aside")]

    def retry_set_aside(self) -> PushStatus:
        return cast(PushStatus, self._connection.call("POST", "/v1/billing/retry"))

    def resend(self, since: datetime, until: datetime, meter: str | None = None) -> PushStatus:
        """Send the tenant's usage of a period to Stripe again, even what Stripe had counted."""
        params = {"since": format_time(since), "until": format_time(until), "meter": meter}
        return cast(PushStatus, self._call("POST", "usage", "resend", params=params))
