"""The activity that pushes ledger events to a billing system."""

from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from midwatch.model.billing.export import ACTIVITY
from midwatch.service.billing import export
from midwatch.service.context import Context


class BillingActivities:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    @activity.defn(name=ACTIVITY)
    def push_events(self) -> bool:
        """Send one batch. Returns True if more events are waiting."""
        batch = export.push_batch(self._ctx)
        if batch.error:
            # If some events got through, this is a rate limit, so a longer backoff would not help.
            wait = batch.retry_after or (timedelta(seconds=1) if batch.sent else None)
            raise ApplicationError(
                f"The billing system did not take every event: {batch.error}",
                next_retry_delay=wait,
            )
        return batch.more
