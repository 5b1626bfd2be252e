"""How far the ledger has been pushed to a billing system, and the requests still to be made."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from midwatch.model.billing.export import ExportRequest, Format
from midwatch.model.billing.ledger import Event
from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.ledger import event_of, feed, ledger
from midwatch.records.schema import Time, metadata
from midwatch.records.tenants import tenants

# Keyed by format, not by URL, so that a billing system at a new address is not sent old events.
pushes = sa.Table(
    "pushes",
    metadata,
    sa.Column("format", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("sent", sa.BigInteger, nullable=False),
    sa.Column("trouble", sa.Text),
)

requests = sa.Table(
    "parcels",
    metadata,
    sa.Column("parcel_id", sa.Text, primary_key=True),
    sa.Column("format", sa.Text, nullable=False),
    sa.Column("event_id", sa.Text, sa.ForeignKey("ledger.id"), nullable=False),
    sa.Column("meter", sa.Text, nullable=False),
    sa.Column("customer", sa.Text, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False),
    sa.Column("in_doubt_since", Time),
    sa.Column("refusal", sa.Text),
    sa.Index(None, "format", "refusal"),
)

_REQUEST_FIELDS = ("meter", "customer", "tries", "in_doubt_since", "refusal")
_WAITING = requests.c.refusal.is_(None)


@dataclass(frozen=True)
class Progress:
    format: Format
    position: int = 0  # Events of the feed up to here have been queued as requests.
    sent: int = 0
    error: str | None = None


def progress(tx: Transaction, form: Format) -> Progress:
    row = tx.execute(sa.select(pushes).filter_by(format=form)).first()
    return Progress(row.format, row.position, row.sent, row.trouble) if row else Progress(form)


def put_progress(tx: Transaction, state: Progress) -> None:
    values = {"position": state.position, "sent": state.sent, "trouble": state.error}
    statements.put(tx, pushes, format=state.format, **values)


def add(tx: Transaction, form: Format, new: Iterable[ExportRequest]) -> None:
    if rows := [
        {"parcel_id": r.id, "format": form, "event_id": r.event.id, **_fields(r)} for r in new
    ]:
        tx.execute(sa.insert(requests), rows)


def pushed_events(
    tx: Transaction, form: Format, tenant_id: str, since: datetime, until: datetime
) -> list[Event]:
    """The tenant's events of that period that the push has reached."""
    query = sa.select(ledger).join(feed).where(feed.c.position <= progress(tx, form).position)
    period = (ledger.c.time >= since, ledger.c.time < until)
    return [*map(event_of, tx.execute(query.where(ledger.c.tenant_id == tenant_id, *period)))]


def unsent_meters(tx: Transaction, form: Format, event_ids: Iterable[str]) -> set[tuple[str, str]]:
    """Event id and meter of each of these events' requests that waits or is set aside."""
    query = sa.select(requests.c.event_id, requests.c.meter).filter_by(format=form)
    rows = tx.execute(query.where(requests.c.event_id.in_(event_ids)))
    return {(row.event_id, row.meter) for row in rows}


def update(tx: Transaction, changed: Iterable[ExportRequest]) -> None:
    if rows := [{"which": request.id, **_fields(request)} for request in changed]:
        tx.execute(sa.update(requests).where(requests.c.parcel_id == sa.bindparam("which")), rows)


def remove(tx: Transaction, ids: Iterable[str]) -> int:
    return tx.execute(sa.delete(requests).where(requests.c.parcel_id.in_(ids))).rowcount


def waiting(tx: Transaction, form: Format, limit: int) -> list[ExportRequest]:
    """Requests that keep failing come last, so that they do not block the others."""
    query = _select(form).where(_WAITING)
    return _fetch(tx, query.order_by(requests.c.tries, ledger.c.time), limit)


def set_aside(tx: Transaction, form: Format, after: str, limit: int) -> list[ExportRequest]:
    query = _select(form).where(~_WAITING, requests.c.parcel_id > after)
    return _fetch(tx, query.order_by(requests.c.parcel_id), limit)


def count(tx: Transaction, form: Format, *, aside: bool) -> int:
    which = ~_WAITING if aside else _WAITING
    return tx.scalar(sa.select(sa.func.count()).where(requests.c.format == form, which)) or 0


def requeue(tx: Transaction, form: Format) -> None:
    """Queue the requests that were set aside again, each with its tenant's current billing id."""
    current = (
        sa.select(tenants.c.billing_id)
        .where(ledger.c.id == requests.c.event_id, tenants.c.id == ledger.c.tenant_id)
        .scalar_subquery()
    )
    customer = sa.func.coalesce(current, requests.c.customer)
    change = sa.update(requests).where(requests.c.format == form, ~_WAITING)
    tx.execute(change.values(refusal=None, in_doubt_since=None, tries=0, customer=customer))


def _fields(request: ExportRequest) -> dict[str, Any]:
    return {name: getattr(request, name) for name in _REQUEST_FIELDS}


def _select(form: Format) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(requests, ledger).join(ledger).where(requests.c.format == form)


def _fetch(tx: Transaction, query: sa.Select[*tuple[Any, ...]], limit: int) -> list[ExportRequest]:
    return [_request(row) for row in tx.execute(query.limit(limit))]


def _request(row: sa.Row[*tuple[Any, ...]]) -> ExportRequest:
    request = ExportRequest(event_of(row), **{name: getattr(row, name) for name in _REQUEST_FIELDS})
    return replace(request, suffix=row.parcel_id.removeprefix(request.id))
