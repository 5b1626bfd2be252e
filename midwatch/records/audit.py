"""The audit trail: a chain of entries per tenant."""

import sqlalchemy as sa

from midwatch.records.schema import Time, metadata, tenant_column

audit = sa.Table(
    "audit",
    metadata,
    tenant_column(primary_key=True),
    sa.Column("seq", sa.BigInteger, primary_key=True),
    sa.Column("time", Time, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("detail", sa.JSON, nullable=False),
    sa.Column("link", sa.LargeBinary, nullable=False),
    sa.Index(None, "run_id", "seq"),
)
