"""The id, size and age of each host's images. The host's heartbeat has only their names."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from midwatch.records import statements
from midwatch.records.database import Transaction
from midwatch.records.schema import metadata

host_images = sa.Table(
    "host_images",
    metadata,
    sa.Column("host_id", sa.Text, primary_key=True),
    sa.Column("images", sa.JSON, nullable=False),
)


def put(tx: Transaction, host_id: str, images: Sequence[Mapping[str, Any]]) -> None:
    statements.put(tx, host_images, host_id=host_id, images=images)


def of_host(tx: Transaction, host_id: str) -> list[dict[str, Any]]:
    query = sa.select(host_images.c.images).where(host_images.c.host_id == host_id)
    return tx.execute(query).scalar() or []
