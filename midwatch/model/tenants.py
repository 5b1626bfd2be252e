"""Tenants, their tiers and their keys, as the API shows them."""

from typing_extensions import TypedDict


class TenantInfo(TypedDict):
    id: str
    name: str
    tier: str
    billing_id: str | None
    suspended: bool


class TierInfo(TypedDict):
    """A limit of null is no limit."""

    name: str
    runs_per_month: int | None
    concurrent_runs: int | None
    max_timeout: str | None
    max_memory: str | None
    cpus: float | None
    disk: str | None
    storage: str | None
    shared_spend_per_month: str | None
    max_tasks: int | None
    max_queued_runs: int | None
    keep_runs: str | None
    keep_versions: str | None


class KeyInfo(TypedDict):
    id: str
    role: str
    tenant: str | None  # Null for the roles that span all tenants.
    label: str | None
    created_at: str
    revoked_at: str | None


class NewKey(KeyInfo):
    key: str  # Shown only once, when the key is created.
