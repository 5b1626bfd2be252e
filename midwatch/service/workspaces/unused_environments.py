"""Removes the environments that no task and no open run needs."""

from midwatch.records import environments, retention
from midwatch.service.background import isolated
from midwatch.service.context import Context


def remove(ctx: Context, tenant_id: str) -> None:
    """A sweep then frees their space."""
    with ctx.db.read() as tx:
        if not environments.unused(tx, tenant_id, ctx.now()):
            return
    with ctx.db.write(tenant_id) as tx:
        unused = environments.unused(tx, tenant_id, now := ctx.now())
        environments.remove(tx, unused, now)
        if any(build.root for build in unused):
            retention.request_sweep(tx, tenant_id)


def remove_all(ctx: Context) -> None:
    """Periodic: remove every tenant's unused environments."""
    with ctx.db.read() as tx:
        tenant_ids = environments.tenant_ids(tx)
    for tenant_id in tenant_ids:
        with isolated(tenant_id=tenant_id):
            remove(ctx, tenant_id)
