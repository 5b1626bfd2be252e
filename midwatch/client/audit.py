"""`client.audit`."""

from collections.abc import Iterator
from datetime import datetime
from typing import cast

from midwatch.client.connection import Namespace
from midwatch.model.audit.entry import Entry, Verification
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.model.units import format_time


class Audit(Namespace):
    def entries(
        self,
        *,
        run: str | None = None,
        kind: str | None = None,
        since: datetime | None = None,
        after: int | None = None,
    ) -> Iterator[Entry]:
        """Oldest first, fetched as they are needed. `after` is the `seq` of the last one seen."""
        filters = {"run": run, "kind": kind, "since": since and format_time(since)}
        return self._pages("audit", **filters, after=after, limit=MAX_PAGE_SIZE)

    def verify(self, head: str | None = None) -> Verification:
        """Check the whole audit log, and that it still contains the `head` of an earlier check."""
        return cast(Verification, self._call("POST", "audit", "verify", params={"head": head}))
