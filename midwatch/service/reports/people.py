"""Who is behind an actor of the audit log."""

from midwatch.model.access import Role
from midwatch.records import keys
from midwatch.service.context import Context


def key_holder(ctx: Context, tenant_name: str, key_id: str) -> tuple[str | None, Role] | None:
    """The label and role of a key, also a revoked one, unless it belongs to another tenant."""
    with ctx.db.read() as tx:
        key = keys.find(tx, id=key_id)
    return (key.label, key.role) if key and key.tenant in (None, tenant_name) else None
