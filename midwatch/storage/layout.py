"""The names of objects in the bucket. They hold ids and numbers, and nothing that a user chose."""

KEYS = "keys/"


def key(owner: str) -> str:
    return f"{KEYS}{owner}"


def tenant(tenant_id: str) -> str:
    return f"tenants/{tenant_id}/"


def blob(tenant_id: str, blob_id: str) -> str:
    return f"{tenant(tenant_id)}blobs/{blob_id}"


def pack(tenant_id: str, pack_id: str = "") -> str:
    """Without an id, the prefix of all the tenant's packs."""
    return f"{tenant(tenant_id)}packs/{pack_id}"


def markers(tenant_id: str) -> str:
    return f"{tenant(tenant_id)}versions/"


def marker(tenant_id: str, workspace_id: str, number: int) -> str:
    return f"{markers(tenant_id)}{workspace_id}/{number:010}"
