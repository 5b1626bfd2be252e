"""Model calls, and each task's monthly spend, with that of the runs which are already stored."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column("run_egress", sa.Column("over_budget", sa.Text(), nullable=True))
    op.create_table(
        "model_calls",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("time", sa.DateTime(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("input_tokens", sa.BigInteger(), nullable=False),
        sa.Column("output_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost", sa.BigInteger(), nullable=False),
        sa.Column("basis", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_model_calls_run_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "number", name="pk_model_calls"),
    )
    op.create_index("ix_model_calls_run_id_basis", "model_calls", ["run_id", "basis"])
    op.create_table(
        "task_spend",
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("cost", sa.BigInteger(), nullable=False),
        sa.Column("dearest_call", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name="fk_task_spend_tenant_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("tenant_id", "task", "month", name="pk_task_spend"),
    )
    # Summed in millionths of a dollar, as the stored unit could overflow, and capped at $1,000,000.
    month, total = "substr(CAST(admitted_at AS TEXT), 1, 7)", "sum(model_cost / 1000000)"
    op.execute(
        "INSERT INTO task_spend (tenant_id, task, month, cost, dearest_call) "
        f"SELECT tenant_id, task, {month}, "
        f"CASE WHEN {total} < 1000000000000 THEN {total} ELSE 1000000000000 END * 1000000, 0 "
        "FROM runs WHERE model_cost > 0 AND admitted_at IS NOT NULL "
        f"GROUP BY tenant_id, task, {month}"
    )
