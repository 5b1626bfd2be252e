"""The ledger's events in one fixed order, for a reader that keeps a cursor."""

import re

from midwatch.model.access import Caller
from midwatch.model.billing.ledger import Event
from midwatch.model.billing.usage import EventPage
from midwatch.model.errors import Conflict, Invalid
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.records import ledger
from midwatch.service.billing.usage import require_all_tenants
from midwatch.service.context import Context

_CURSOR = re.compile(r"[0-9]{1,18}")


def events(
    ctx: Context, caller: Caller, after: str | None = None, limit: int = MAX_PAGE_SIZE
) -> EventPage:
    require_all_tenants(caller)
    if after and not _CURSOR.fullmatch(after):
        raise Invalid("That is not a cursor of this feed; pass `next` of the page before.")
    position = int(after or 0)
    found = read(ctx, position, limit)
    return {
        "events": [event.as_cloud_event() for _, event in found],
        "next": str(found[-1][0] if found else position),
    }


def read(ctx: Context, position: int, limit: int) -> list[tuple[int, Event]]:
    """The events after that position. Fewer than `limit` means that no more had committed."""
    with ctx.db.read() as tx:
        last, waiting = ledger.last_position(tx), ledger.unplaced(tx, 1)
    if position > last:
        # Accepting the cursor would skip the events that later get the positions below it.
        raise Conflict(
            f"The cursor {position} is past the end of the feed, as after a restore from a backup; "
            "read again from the start, and leave out the event ids that you have."
        )
    if waiting and position + limit > last:
        with ctx.db.write("feed") as tx:
            ledger.place(tx, ledger.unplaced(tx, limit))
    with ctx.db.read() as tx:
        return ledger.after(tx, position, limit)
