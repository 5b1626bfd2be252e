"""How far the ledger has been pushed to a billing system, and the requests still to be made."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from midwatch.model.billing.export import ExportRequest, Format
from midwatch.records.database import Transaction, upsert
from midwatch.records.ledger import event_of, ledger
from midwatch.records.schema import Time, metadata
from midwatch.records.tenants import tenants

# By format and not by URL: the same system at a new address must not get everything again.
pushes = sa.Table(
    "pushes",
    metadata,
    sa.Column("format", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("sent", sa.BigInteger, nullable=False),
    sa.Column("trouble", sa.Text),
)

parcels = sa.Table(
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

_OWN = ("meter", "customer", "tries", "in_doubt_since", "refusal")
_WAITING = parcels.c.refusal.is_(None)


@dataclass(frozen=True)
class Push:
    format: Format
    position: int = 0  # Events of the feed up to here have been made into parcels.
    sent: int = 0
    trouble: str | None = None


def push(tx: Transaction, form: Format) -> Push:
    row = tx.execute(sa.select(pushes).filter_by(format=form)).first()
    return Push(**row._asdict()) if row else Push(form)


def put_push(tx: Transaction, state: Push) -> None:
    insert = upsert(tx, pushes).values(vars(state))
    tx.execute(insert.on_conflict_do_update(index_elements=pushes.primary_key, set_=vars(state)))


def add(tx: Transaction, form: Format, new: Iterable[ExportRequest]) -> None:
    if rows := [
        {"parcel_id": p.id, "format": form, "event_id": p.event.id, **_own(p)} for p in new
    ]:
        tx.execute(sa.insert(parcels), rows)


def update(tx: Transaction, changed: Iterable[ExportRequest]) -> None:
    if rows := [{"which": parcel.id, **_own(parcel)} for parcel in changed]:
        tx.execute(sa.update(parcels).where(parcels.c.parcel_id == sa.bindparam("which")), rows)


def remove(tx: Transaction, taken: Iterable[ExportRequest]) -> int:
    ids = [parcel.id for parcel in taken]
    return tx.execute(sa.delete(parcels).where(parcels.c.parcel_id.in_(ids))).rowcount


def waiting(tx: Transaction, form: Format, limit: int) -> list[ExportRequest]:
    """Those that keep failing come last, so that they hold up no other."""
    return _some(tx, _of(form).where(_WAITING).order_by(parcels.c.tries, ledger.c.time), limit)


def set_aside(tx: Transaction, form: Format, after: str, limit: int) -> list[ExportRequest]:
    query = _of(form).where(~_WAITING, parcels.c.parcel_id > after)
    return _some(tx, query.order_by(parcels.c.parcel_id), limit)


def count(tx: Transaction, form: Format, *, aside: bool) -> int:
    which = ~_WAITING if aside else _WAITING
    return tx.scalar(sa.select(sa.func.count()).where(parcels.c.format == form, which)) or 0


def release(tx: Transaction, form: Format) -> None:
    """Have what was set aside sent again, to the billing id that its tenant has now."""
    current = (
        sa.select(tenants.c.billing_id)
        .where(ledger.c.id == parcels.c.event_id, tenants.c.id == ledger.c.tenant_id)
        .scalar_subquery()
    )
    customer = sa.func.coalesce(current, parcels.c.customer)
    change = sa.update(parcels).where(parcels.c.format == form, ~_WAITING)
    tx.execute(change.values(refusal=None, in_doubt_since=None, tries=0, customer=customer))


def _own(parcel: ExportRequest) -> dict[str, Any]:
    return {name: getattr(parcel, name) for name in _OWN}


def _of(form: Format) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(parcels, ledger).join(ledger).where(parcels.c.format == form)


def _some(tx: Transaction, query: sa.Select[*tuple[Any, ...]], limit: int) -> list[ExportRequest]:
    return [
        ExportRequest(event_of(row), **{name: getattr(row, name) for name in _OWN})
        for row in tx.execute(query.limit(limit))
    ]
