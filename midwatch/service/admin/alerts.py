"""Notifies of a fault that lasts, once, and again when it is over.

Every API process and worker runs this, so that any one of them can hang or die. A tenant's open
incident is a row, which keeps the others from repeating the alert. While no row can be written, an
API process sends the alert itself, to the channels that it last read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from midwatch.model.access import Tenant
from midwatch.model.errors import Unavailable
from midwatch.model.health import Fault, Timing
from midwatch.model.incidents import Alert, alerts_for, ended_text, goes_on
from midwatch.model.notifications import OUTAGE, OUTAGE_OVER
from midwatch.records import incidents, notifications, tenants, waits
from midwatch.records.database import Transaction
from midwatch.records.incidents import Incident
from midwatch.records.notifications import Channel
from midwatch.service.admin import health
from midwatch.service.admin.single_flight import SingleFlight
from midwatch.service.background import Jobs, isolated, log_failure
from midwatch.service.context import Context
from midwatch.service.notifications import delivery, outbox
from midwatch.service.notifications.sender.messages import Message

_KEEP = timedelta(days=90)


@dataclass
class _Recipient:
    """A tenant, as the database last described it."""

    tenant: Tenant
    next_work: datetime | None
    channels: list[Channel] = field(default_factory=list)
    open_topics: set[str] = field(default_factory=set)

    def new_alerts(self, faults: Sequence[Fault], now: datetime) -> list[Alert]:
        has_work = self.next_work is not None and self.next_work <= now
        alerts = alerts_for(self.tenant, faults, has_work=has_work)
        return [alert for alert in alerts if alert.topic not in self.open_topics]


def jobs(ctx: Context, *, standby: bool) -> Jobs:
    seconds = Timing(ctx.settings.stall_timeout).interval.total_seconds()
    return {
        "alerts": (seconds, Alerter(ctx, standby=standby).check),
        "alert delivery": (min(seconds, 2), partial(delivery.deliver, ctx, alerts=True)),
    }


class Alerter:
    """A `standby` waits longer, and sends only through the database, so it repeats no alert."""

    def __init__(self, ctx: Context, *, standby: bool) -> None:
        self._ctx, self._standby = ctx, standby
        self._timing = Timing(ctx.settings.stall_timeout)
        self._failing_since: dict[str, datetime] = {}
        self._recipients: dict[str, _Recipient] = {}
        # By tenant and topic: alerts that were sent while their incidents could not be written.
        self._unrecorded = defaultdict[str, dict[str, tuple[Alert, datetime]]](dict)
        self._recording, self._loading_keys = SingleFlight[None](), SingleFlight[None]()

    def check(self) -> None:
        found = health.examine(self._ctx)
        lasting = self._lasting(found.faults)
        if not found.fault("records") and self._try_to_record(found.faults, lasting):
            if not found.fault("s3"):
                self._loading_keys.join(self._load_keys)
        elif self._standby:
            self._failing_since.clear()
        else:
            self._send_unrecorded(lasting)

    def _lasting(self, faults: Sequence[Fault]) -> list[Fault]:
        now, delay = self._ctx.now(), self._timing.confirm * (2 if self._standby else 1)
        self._failing_since = {f.check: self._failing_since.get(f.check, now) for f in faults}
        return [fault for fault in faults if now - self._failing_since[fault.check] >= delay]

    def _load_keys(self) -> None:
        """A tenant's key opens its channels, and cannot be fetched once the file store hangs."""
        for tenant_id in self._recipients:
            with isolated(tenant_id=tenant_id):
                self._ctx.keyring.preload(tenant_id)

    def _reachable(self) -> list[_Recipient]:
        return [r for r in self._recipients.values() if self._ctx.keyring.has(r.tenant.id)]

    def _try_to_record(self, faults: Sequence[Fault], lasting: Sequence[Fault]) -> bool:
        call = self._recording.join(partial(self._record, faults, lasting))
        try:
            call.result(self._timing.confirm.total_seconds())
        except Unavailable as error:
            log_failure(error, job="alerts")
        except TimeoutError:
            pass  # A process that hangs holds the write lock.
        else:
            return True
        return False

    def _record(self, faults: Sequence[Fault], lasting: Sequence[Fault]) -> None:
        ctx = self._ctx
        with ctx.db.read() as tx:
            self._recipients = _recipients(tx)
        for recipient in self._reachable():
            tenant, new = recipient.tenant, recipient.new_alerts(lasting, ctx.now())
            if new or recipient.open_topics or self._unrecorded.get(tenant.id):
                with isolated(tenant_id=tenant.id):
                    with ctx.db.write(tenant.id) as tx:
                        topics = self._update(tx, tenant, faults, new)
                    recipient.open_topics = topics  # Only once the commit has succeeded.
                    self._unrecorded.pop(tenant.id, None)

    def _update(
        self, tx: Transaction, tenant: Tenant, faults: Sequence[Fault], new: Sequence[Alert]
    ) -> set[str]:
        """Prolong, end and begin the tenant's incidents. Returns the topics that stay open."""
        ctx, now, topics = self._ctx, self._ctx.now(), set()
        for incident in incidents.open_of(tx, tenant.id):
            if goes_on(tenant, incident.topic, faults):
                incidents.update(tx, incident.id, seen_at=now)
            elif now - incident.seen_at >= self._timing.clear:
                _end(ctx, tx, incident)
                continue
            topics.add(incident.topic)
        sent = self._unrecorded.get(tenant.id, {})
        for topic, (alert, began_at) in ({a.topic: (a, now) for a in new} | sent).items():
            if topic not in topics:
                topics.add(topic)
                row = {"topic": topic, "cause": alert.cause, "began_at": began_at, "seen_at": now}
                incidents.add(tx, tenant_id=tenant.id, **row)
                if topic not in sent:
                    title, body = alert.title, alert.body
                    outbox.enqueue(ctx, tx, tenant.id, kind=OUTAGE, title=title, body=body)
        return topics

    def _send_unrecorded(self, lasting: Sequence[Fault]) -> None:
        now = self._ctx.now()
        unsent = [
            (recipient.tenant, channel, alert)
            for recipient in self._reachable()
            for alert in recipient.new_alerts(lasting, now)
            if alert.topic not in self._unrecorded.get(recipient.tenant.id, {})
            for channel in recipient.channels
        ]
        messages = [(t, channel, Message(OUTAGE, a.title, a.body)) for t, channel, a in unsent]
        arrivals = delivery.send_now(self._ctx, messages)
        for (tenant, _, alert), arrived in zip(unsent, arrivals, strict=True):
            if arrived:
                self._unrecorded[tenant.id][alert.topic] = alert, now


def _recipients(tx: Transaction) -> dict[str, _Recipient]:
    next_work = waits.next_work(tx)
    found = {each.id: _Recipient(each, next_work.get(each.id)) for each in tenants.every(tx)}
    for channel in notifications.all_channels(tx):
        found[channel.tenant_id].channels.append(channel)
    for incident in incidents.all_open(tx):
        found[incident.tenant_id].open_topics.add(incident.topic)
    return found


def _end(ctx: Context, tx: Transaction, incident: Incident) -> None:
    incidents.update(tx, incident.id, ended_at=incident.seen_at)
    incidents.remove_ended(tx, incident.tenant_id, before=ctx.now() - _KEEP)
    title, body = ended_text(incident.topic, incident.cause, incident.began_at, incident.seen_at)
    outbox.enqueue(ctx, tx, incident.tenant_id, kind=OUTAGE_OVER, title=title, body=body)
