"""Bulk changes, made in small steps so that other writers hardly wait."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from midwatch.records.database import Transaction
from midwatch.service.context import Context

T = TypeVar("T")

BATCH = 200


def batches(items: Sequence[T], size: int = BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@contextmanager
def paced_write(ctx: Context, tenant_id: str) -> Iterator[Transaction]:
    """A write transaction, and then a pause of the same length.

    SQLite has no queue for its lock: other processes poll, and would never find it free.
    """
    with ctx.db.write(tenant_id) as tx:
        began = time.monotonic()
        yield tx
    time.sleep(time.monotonic() - began)
