"""Each tenant's open billing period. Nothing is added to an earlier one, even by a slow clock."""

from dataclasses import dataclass

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import metadata, tenant_column
from midwatch.records.tenants import tenants

periods = sa.Table(
    "books",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("month", sa.Text, nullable=False),
    sa.Column("announced", sa.JSON, nullable=False),
)


@dataclass(frozen=True)
class BillingPeriod:
    tenant_id: str
    month: str
    announced: list[str]  # The keys of the quota warnings that were sent in this month.


def find(tx: Transaction, tenant_id: str) -> BillingPeriod | None:
    row = tx.execute(sa.select(periods).where(periods.c.tenant_id == tenant_id)).first()
    return BillingPeriod(**row._asdict()) if row else None


def put(tx: Transaction, period: BillingPeriod) -> None:
    statements.put(tx, periods, **vars(period))


def open_before(tx: Transaction, month: str, tenant_id: str | None) -> list[str]:
    """The tenants whose open period is before `month`. `tenant_id` limits the search to one."""
    query = (
        sa.select(tenants.c.id)
        .outerjoin(periods)
        .where(sa.func.coalesce(periods.c.month, "") < month)
    )
    return list(tx.scalars(query.where(tenants.c.id == tenant_id) if tenant_id else query))
