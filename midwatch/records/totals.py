"""Running sums of the ledger, kept in step with it so that no reader has to add up events."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from midwatch.model.billing.ledger import Amounts
from midwatch.model.billing.months import end_of, start_of
from midwatch.model.billing.usage import Grouping
from midwatch.model.runs.run import OPEN
from midwatch.records.database import Transaction
from midwatch.records.runs import runs
from midwatch.records.schema import metadata
from midwatch.records.tenants import tenants

ORDER = ("tenant", "tenant_id", "item", "tier")

totals = sa.Table(
    "totals",
    metadata,
    sa.Column("month", sa.Text, primary_key=True),
    sa.Column("grouping", sa.Text, primary_key=True),
    sa.Column("tenant_id", sa.Text, primary_key=True),
    sa.Column("item", sa.Text, primary_key=True),
    sa.Column("tier", sa.Text, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("billing_id", sa.Text),
    sa.Column("runs_limit", sa.BigInteger),
    # Added up in Python, where a sum can neither overflow nor turn into a float.
    sa.Column("amounts", sa.JSON, nullable=False),
    sa.Index(None, "month", "grouping", *ORDER),
)


@dataclass(frozen=True)
class Total:
    month: str
    grouping: Grouping
    tenant_id: str
    item: str  # The month, the day or the task, as `grouping` says.
    tier: str
    tenant: str
    billing_id: str | None
    runs_limit: int | None
    amounts: Amounts


def add(tx: Transaction, total: Total) -> None:
    """Add to the row of the same key. The caller holds the tenant's write lock."""
    key = _key(total)
    before = tx.scalar(sa.select(totals.c.amounts).filter_by(**key))
    amounts = total.amounts + Amounts.load(before) if before else total.amounts
    row = vars(total) | {"amounts": amounts.dump()}
    tx.execute(sa.update(totals).filter_by(**key) if before else sa.insert(totals), row)


def of_month(tx: Transaction, tenant_id: str, month: str) -> list[Total]:
    """The tenant's sums for that month, one per tier."""
    query = sa.select(totals).filter_by(month=month, grouping="month", tenant_id=tenant_id)
    return [_total(row) for row in tx.execute(query)]


def page(
    tx: Transaction,
    month: str,
    grouping: Grouping,
    tenant_id: str | None,
    after: Sequence[str] | None,
    limit: int,
) -> list[Total]:
    """One tenant's sums, or with None everyone's, starting after the key `after` in ORDER."""
    order = totals.c[ORDER]
    query = sa.select(totals).filter_by(month=month, grouping=grouping)
    if tenant_id:
        # In the primary key's own order, or the planner might walk the index of all tenants.
        query = query.filter_by(tenant_id=tenant_id).order_by(totals.c.item, totals.c.tier)
    else:
        query = query.order_by(*order)
    if after:
        query = query.where(sa.tuple_(*order) > tuple(after))
    return [_total(row) for row in tx.execute(query.limit(limit))]


def remove(tx: Transaction, total: Total) -> None:
    tx.execute(sa.delete(totals).filter_by(**_key(total)))


def used(tx: Transaction, tenant_id: str, month: str) -> Amounts:
    """What counts against that month's limits."""
    settled = (total.amounts for total in of_month(tx, tenant_id, month))
    return sum(settled, unsettled(tx, tenant_id, month))


def unsettled(tx: Transaction, tenant_id: str, month: str) -> Amounts:
    """How many runs of that month are not in the ledger yet, and their spend on shared keys."""
    sums = sa.select(sa.func.count(), sa.func.sum(runs.c.shared_model_cost))
    count, spend = tx.execute(sums.where(_unsettled(month), runs.c.tenant_id == tenant_id)).one()
    return Amounts(runs=count, shared_model_cost=spend or Decimal())


def runs_counted(tx: Transaction, month: str, among: Collection[str]) -> Counter[str]:
    """The runs of `used`, for several tenants."""
    open_runs = sa.select(runs.c.tenant_id, sa.func.count()).group_by(runs.c.tenant_id)
    found = tx.execute(open_runs.where(_unsettled(month), runs.c.tenant_id.in_(among)))
    counts = Counter(dict(found.all()))
    settled = sa.select(totals).filter_by(month=month, grouping="month")
    for total in map(_total, tx.execute(settled.where(totals.c.tenant_id.in_(among)))):
        counts[total.tenant_id] += total.amounts.runs
    return counts


def current_tiers(tx: Transaction, among: Collection[str]) -> dict[str, str]:
    """The tier of each of these tenants that still exists."""
    query = sa.select(tenants.c.id, tenants.c.tier).where(tenants.c.id.in_(among))
    return dict(tx.execute(query).all())


def unsettled_tenants(tx: Transaction, month: str, among: Collection[str]) -> set[str]:
    has_one = sa.exists().where(_unsettled(month), runs.c.tenant_id == tenants.c.id)
    return set(tx.scalars(sa.select(tenants.c.id).where(tenants.c.id.in_(among), has_one)))


def _unsettled(month: str) -> sa.ColumnElement[bool]:
    return sa.and_(
        runs.c.status.in_(sorted(OPEN)),
        runs.c.admitted_at >= start_of(month),
        runs.c.admitted_at < end_of(month),
    )


def _key(total: Total) -> dict[str, str]:
    return {column.name: getattr(total, column.name) for column in totals.primary_key}


def _total(row: sa.Row[Any]) -> Total:
    values: dict[str, Any] = row._asdict() | {"amounts": Amounts.load(row.amounts)}
    return Total(**values)
