"""The one step of pushing the ledger."""

from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from midwatch.model.billing.export import STEP
from midwatch.service.billing import export
from midwatch.service.context import Context


class BillingSteps:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    @activity.defn(name=STEP)
    def push_events(self) -> bool:
        """True if more events wait."""
        done = export.push_round(self._ctx)
        if done.trouble:
            # While some events get through, this is a rate limit: no cause to back off further.
            wait = done.wait or (timedelta(seconds=1) if done.sent else None)
            raise ApplicationError(
                f"The billing system did not take every event: {done.trouble}",
                next_retry_delay=wait,
            )
        return done.more
