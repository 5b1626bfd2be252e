"""Each host's images, for clients that cannot ask its dockerd."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "host_images",
        sa.Column("host_id", sa.Text(), nullable=False),
        sa.Column("images", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("host_id", name="pk_host_images"),
    )
