"""What `expect` saw of an attempt's requests, and what `deliver` sent."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("statuses", sa.JSON(), nullable=True))
    op.add_column("runs", sa.Column("deliveries", sa.JSON(), nullable=True))
    op.create_table(
        "delivered_outputs",
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("mac", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id", "task"],
            ["tasks.tenant_id", "tasks.name"],
            name="fk_delivered_outputs_tenant_id_task",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("tenant_id", "task", name="pk_delivered_outputs"),
    )
