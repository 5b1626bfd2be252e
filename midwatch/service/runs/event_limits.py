"""Checks an event's size against the disk reserve and its tenant's storage limit."""

from midwatch.model.access import Tenant
from midwatch.records.database import Transaction
from midwatch.service import disk
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.service.workspaces.store import StorageQuota


def check(ctx: Context, tx: Transaction, tenant: Tenant, event: bytes) -> None:
    if not disk.fits(ctx.settings, len(event)):
        raise disk.DiskFull
    StorageQuota(ctx, tenant.id, tiers.tier_named(ctx, tenant.tier).storage).check(tx, len(event))
