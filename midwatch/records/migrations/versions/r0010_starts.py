"""How many sandboxes a host starts at once, and since when an attempt has been starting one."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("hosts", sa.Column("starts", sa.Integer(), nullable=True))
    op.add_column("attempts", sa.Column("placed_at", sa.DateTime(), nullable=True))
