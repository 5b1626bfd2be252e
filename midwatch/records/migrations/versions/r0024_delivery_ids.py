"""The delivery ids of webhooks expire."""

import sqlalchemy as sa
from alembic import op

revision = "0024"
down_revision = "0023"


def upgrade() -> None:
    table = "used_request_keys"
    op.add_column(table, sa.Column("delivered_at", sa.DateTime(), nullable=True))
    op.create_index(f"ix_{table}_tenant_id_delivered_at", table, ["tenant_id", "delivered_at"])
