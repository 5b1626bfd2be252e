"""Rotating the master key, and recovering workspaces from that key and the bucket alone."""

from midwatch.model.access import Tenant
from midwatch.model.errors import Damaged, NotFound
from midwatch.model.files.types import Recovered
from midwatch.model.names import DEFAULT_TENANT
from midwatch.records import packs, tenants, versions
from midwatch.records.migrations import migrate
from midwatch.service.audit import audit_log
from midwatch.service.billing import ledger, tiers
from midwatch.service.context import Context
from midwatch.service.tenants import api_keys
from midwatch.service.workspaces.commit import markers
from midwatch.service.workspaces.store import Store


def rotate_master_key(ctx: Context) -> int:
    """Returns the number of data keys that were rewrapped. No other object is rewritten."""
    count = ctx.keyring.rotate()
    with ctx.db.read() as tx:
        default = tenants.find(tx, DEFAULT_TENANT)
    if default:
        with ctx.db.write(default.id) as tx:
            actor = api_keys.INSTALLATION.actor
            audit_log.record(ctx, tx, default.id, actor, "master_key.rotated", {"keys": count})
    return count


def recover(ctx: Context, tier: str) -> Recovered:
    """Add to the records each tenant, pack and version that only the bucket knows of."""
    tiers.check_offered(ctx, tier)
    if not (names := ctx.keyring.tenants()):
        raise NotFound(
            f"The bucket {ctx.settings.s3_bucket} holds no tenant's key; check MIDWATCH_HOME and "
            "the S3 settings."
        )
    migrate(ctx.db)
    found: Recovered = {"tenants": [], "versions": 0, "problems": []}
    for tenant_id, name in names.items():
        found["tenants"].append(_add_tenant(ctx, Tenant(tenant_id, name, tier)))
        found["versions"] += import_from_bucket(Store(ctx, tenant_id), found["problems"])
    return found


def import_from_bucket(store: Store, problems: list[str]) -> int:
    """Record a tenant's packs and versions that only the bucket has, and count the versions."""
    _import_packs(store, problems)
    return _import_versions(store, problems)


def _add_tenant(ctx: Context, tenant: Tenant) -> str:
    with ctx.db.write(tenant.id) as tx:
        if known := next((t for t in tenants.every(tx) if t.id == tenant.id), None):
            return known.name
        if tenants.find(tx, tenant.name):  # A start on an empty database has reused the name.
            tenant = Tenant(tenant.id, f"{tenant.name[:50]}-{tenant.id[:8]}", tenant.tier)
        tenants.insert(tx, tenant, ctx.now())
        ledger.refresh_open_month(ctx, tx, tenant)
        detail = {"name": tenant.name, "tier": tenant.tier}
        audit_log.record(
            ctx, tx, tenant.id, api_keys.INSTALLATION.actor, "tenant.recovered", detail
        )
    return tenant.name


def _import_packs(store: Store, problems: list[str]) -> None:
    db, tenant_id = store.ctx.db, store.tenant_id
    with db.read() as tx:
        known = packs.sizes(tx, tenant_id) | packs.sizes(tx, tenant_id, marked=True)
    for pack_id, size in store.packs.sizes().items():
        if pack_id in known:
            continue
        try:
            pack = store.packs.index(pack_id, size)
        except Damaged as error:
            problems.append(str(error))
            continue
        with db.write(tenant_id) as tx:
            packs.add(tx, tenant_id, pack.id, pack.size, pack.locations)


def _import_versions(store: Store, problems: list[str]) -> int:
    db, kept = store.ctx.db, markers(store.ctx, store.tenant_id)
    with db.read() as tx:
        present = versions.where(tx, tenant_id=store.tenant_id)
    known = {kept.name(version.workspace, version.number) for version in present}
    added = 0
    for name in set(kept.names()) - known:
        try:
            version = kept.get(name)
            store.reader.fetch(version.root.chunks)
        except Damaged as error:
            problems.append(f"{name} is left out. {error}")
            continue
        with db.write(store.tenant_id) as tx:
            versions.insert(tx, version, marked=True)
        added += 1
    return added
