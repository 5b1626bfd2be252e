"""Where the segments of each run's transcript are."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.create_table(
        "transcript_segments",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("end", sa.BigInteger(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("blob", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_transcript_segments_run_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "start", name="pk_transcript_segments"),
    )
