"""Retention, and the sizes of logs and skills, with those that are already stored."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    _create_for_tenants("log_totals", sa.Column("size", sa.BigInteger(), nullable=False))
    _create_for_tenants(
        "skills",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("blob", sa.Text(), nullable=True),
        sa.Column("size", sa.BigInteger(), nullable=True),
        sa.Column("stored_at", sa.DateTime(), nullable=False),
        key=("digest",),
    )
    _create_for_tenants("unused_blobs", sa.Column("name", sa.Text(), nullable=False), key=("name",))
    _create_for_tenants(
        "audit_trims",
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("link", sa.LargeBinary(), nullable=False),
        sa.Column("fault", sa.Text(), nullable=True),
        sa.Column("proof", sa.LargeBinary(), nullable=False),
    )
    _create_for_tenants(
        "retention",
        sa.Column("last_due_at", sa.DateTime(), nullable=True),
        sa.Column("unswept", sa.BigInteger(), nullable=False),
        sa.Column("sweep_after", sa.DateTime(), nullable=True),
    )
    _create_for_tenants(
        "used_request_keys",
        sa.Column("request_key", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        key=("request_key",),
    )
    op.create_table(
        "backup_leases",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_backup_leases"),
    )
    op.execute(
        'INSERT INTO log_totals (tenant_id, size) SELECT tenant_id, sum("end" - start) '
        "FROM log_segments JOIN runs ON runs.id = run_id GROUP BY tenant_id"
    )
    op.execute(
        "INSERT INTO skills (tenant_id, digest, stored_at) "
        "SELECT tenant_id, skill, max(created_at) FROM revisions WHERE skill IS NOT NULL "
        "GROUP BY tenant_id, skill"
    )


def _create_for_tenants(
    name: str, *columns: sa.schema.SchemaItem, key: tuple[str, ...] = ()
) -> None:
    op.create_table(
        name,
        sa.Column("tenant_id", sa.Text(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name=f"fk_{name}_tenant_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("tenant_id", *key, name=f"pk_{name}"),
    )
