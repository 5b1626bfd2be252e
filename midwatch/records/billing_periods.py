"""Each tenant's open month. Nothing new enters an earlier one, whatever a host's clock says."""

from dataclasses import dataclass

import sqlalchemy as sa

from midwatch.records.database import Transaction, upsert
from midwatch.records.schema import metadata, tenant_column
from midwatch.records.tenants import tenants

books = sa.Table(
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
    announced: list[str]  # The quota notices that this month has had.


def find(tx: Transaction, tenant_id: str) -> BillingPeriod | None:
    row = tx.execute(sa.select(books).where(books.c.tenant_id == tenant_id)).first()
    return BillingPeriod(**row._asdict()) if row else None


def put(tx: Transaction, book: BillingPeriod) -> None:
    change = {"month": book.month, "announced": book.announced}
    insert = upsert(tx, books).on_conflict_do_update(index_elements=books.primary_key, set_=change)
    tx.execute(insert, vars(book))


def behind(tx: Transaction, month: str, tenant_id: str | None) -> list[str]:
    """The tenants, of one or of all, for which an earlier month than this is still open."""
    query = (
        sa.select(tenants.c.id).outerjoin(books).where(sa.func.coalesce(books.c.month, "") < month)
    )
    return list(tx.scalars(query.where(tenants.c.id == tenant_id) if tenant_id else query))
