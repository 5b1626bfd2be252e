"""The ledger: its append-only events, and the feed that puts them in order."""

from typing import Any

import sqlalchemy as sa

from midwatch.model.billing.ledger import Amounts, Event
from midwatch.records.database import Transaction, upsert
from midwatch.records.schema import Time, metadata

# No column refers to a tenant or a run, as the ledger outlives both. Triggers refuse any change.
ledger = sa.Table(
    "ledger",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("time", Time, nullable=False),
    sa.Column("tenant_id", sa.Text, nullable=False),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("billing_id", sa.Text),
    sa.Column("tier", sa.Text, nullable=False),
    sa.Column("amounts", sa.JSON, nullable=False),
    sa.Column("task", sa.Text),
    sa.Column("run_id", sa.Text),
)

# A number assigned at INSERT would be a bad cursor: 7 can commit after a reader has passed 8.
# So an event gets its position only once it has committed, from one writer at a time.
feed = sa.Table(
    "feed",
    metadata,
    sa.Column("event_id", sa.Text, sa.ForeignKey("ledger.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, unique=True),
)


def append(tx: Transaction, event: Event) -> bool:
    """False if the ledger has that event already."""
    insert = upsert(tx, ledger).on_conflict_do_nothing().returning(ledger.c.id)
    if tx.scalar(insert, vars(event) | {"amounts": event.amounts.dump()}) is None:
        return False
    tx.execute(sa.insert(feed), {"event_id": event.id})
    return True


def has_event(tx: Transaction, event_id: str) -> bool:
    return tx.scalar(sa.select(ledger.c.id).where(ledger.c.id == event_id)) is not None


def unplaced(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(feed.c.event_id).where(feed.c.position.is_(None)).limit(limit)
    return list(tx.scalars(query))


def last_position(tx: Transaction) -> int:
    return tx.scalar(sa.select(sa.func.max(feed.c.position))) or 0


def count_after(tx: Transaction, position: int) -> int:
    unplaced = tx.scalar(sa.select(sa.func.count()).where(feed.c.position.is_(None))) or 0
    return last_position(tx) - position + unplaced


def place(tx: Transaction, event_ids: list[str]) -> None:
    """Give these events the next positions in the feed."""
    numbered = enumerate(event_ids, last_position(tx) + 1)
    if rows := [{"event": event_id, "position": position} for position, event_id in numbered]:
        tx.execute(sa.update(feed).where(feed.c.event_id == sa.bindparam("event")), rows)


def after(tx: Transaction, position: int, limit: int) -> list[tuple[int, Event]]:
    query = sa.select(feed.c.position, ledger).join(ledger).where(feed.c.position > position)
    rows = tx.execute(query.order_by(feed.c.position).limit(limit))
    return [(row.position, event_of(row)) for row in rows]


def event_of(row: sa.Row[*tuple[Any, ...]]) -> Event:
    values = {column.name: row._mapping[column] for column in ledger.c}
    values["amounts"] = Amounts.load(row.amounts)
    return Event(**values)
