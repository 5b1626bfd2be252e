"""Why a host cannot start a sandbox, and the disk that hosts have and tasks need."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("hosts", sa.Column("fault", sa.Text(), nullable=True))
    op.add_column("hosts", sa.Column("disk", sa.BigInteger(), nullable=True))
    op.add_column("hosts", sa.Column("warning", sa.Text(), nullable=True))
    op.create_table(
        "disk_needs",
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id", "task"],
            ["tasks.tenant_id", "tasks.name"],
            name="fk_disk_needs_tenant_id_task",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("tenant_id", "task", name="pk_disk_needs"),
    )
