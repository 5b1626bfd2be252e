"""Usage, and the ledger's events."""

from collections.abc import Iterator
from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.usage import EventPage, Grouping, UsageRow


class Usage(Namespace):
    def list(
        self, month: str | None = None, *, by: Grouping = "month", all_tenants: bool = False
    ) -> Iterator[UsageRow]:
        """The rows of a month such as `2027-01`; by default, of this one."""
        path = "/v1/usage" if all_tenants else self._connection.path("usage")
        return self._connection.pages(path, month=month, by=by)

    def events(self, after: str | None = None, limit: int | None = None) -> EventPage:
        """The next events. Keep `next` with what you make of them, and pass it as `after`."""
        params = {"after": after, "limit": limit}
        return cast(EventPage, self._connection.call("GET", "/v1/usage/events", params=params))
