"""Pipeline runs, backfills, webhooks and file triggers."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    for name in ("pipeline", "logical_date", "backfill"):
        op.add_column("runs", sa.Column(name, sa.Text(), nullable=True))
    for name in ("superseded", "waits_turn", "has_event"):
        op.add_column(
            "runs", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column("runs", sa.Column("logical_time", sa.DateTime(), nullable=True))
    op.add_column("runs", sa.Column("causes", sa.JSON(), nullable=True))
    op.execute("UPDATE runs SET pipeline = id, logical_time = scheduled_for")
    _index("runs", "tenant_id", "task", "logical_time")
    _index("runs", "pipeline", "task")
    _index("runs", "backfill", "status")

    op.create_table(
        "backfills",
        sa.Column("id", sa.Text(), nullable=False),
        *_task_columns("backfills"),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("first", sa.Text(), nullable=False),
        sa.Column("last", sa.Text(), nullable=False),
        sa.Column("rerun", sa.Boolean(), nullable=False),
        sa.Column("parallel", sa.Integer(), nullable=False),
        sa.Column("params", sa.JSON(), nullable=False),
        sa.Column("times", sa.JSON(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_backfills"),
    )
    _index("backfills", "status")
    _index("backfills", "tenant_id", "task", "created_at")
    op.create_table(
        "webhooks",
        *_task_columns("webhooks"),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("sealed_secret", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("tenant_id", "task", name="pk_webhooks"),
        sa.UniqueConstraint("id", name="uq_webhooks_id"),
    )
    op.create_table(
        "file_watches",
        *_task_columns("file_watches"),
        sa.Column("workspace", sa.Text(), nullable=False),
        sa.Column("seen", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("tenant_id", "task", name="pk_file_watches"),
    )
    op.create_table(
        "run_events",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_run_events_run_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["tenant_id"], ["tenants.id"], name="fk_run_events_tenant_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", name="pk_run_events"),
    )
    _index("run_events", "tenant_id", "size")


def _index(table: str, *columns: str) -> None:
    op.create_index(f"ix_{table}_{'_'.join(columns)}", table, [*columns])


def _task_columns(table: str) -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("tenant_id", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["tenant_id", "task"],
            ["tasks.tenant_id", "tasks.name"],
            name=f"fk_{table}_tenant_id_task",
            ondelete="CASCADE",
        ),
    ]
