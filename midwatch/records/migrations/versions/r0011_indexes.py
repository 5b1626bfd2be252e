"""Indexes for the questions that went through a tenant's whole history, queue or tasks."""

from alembic import op

revision = "0011"
down_revision = "0010"

_INDEXES = [
    ("alarms", ["tenant_id", "set_at"]),
    ("runs", ["status", "wants_slot", "tenant_id", "queued_at"]),
    ("runs", ["tenant_id", "finished_at"]),
    ("runs", ["status", "tenant_id", "task", "queued_at"]),
]


def upgrade() -> None:
    for table, columns in _INDEXES:
        op.create_index("_".join(["ix", table, *columns]), table, columns)
