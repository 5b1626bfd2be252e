"""What counts as a tenant's storage."""

from midwatch.records import logs, packs, skills, triggers
from midwatch.records.database import Transaction


def stored_bytes(tx: Transaction, tenant_id: str) -> int:
    return sum(kind.stored_bytes(tx, tenant_id) for kind in (packs, logs, skills, triggers))
