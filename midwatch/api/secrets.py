"""Routes: secrets."""

from fastapi import APIRouter

from midwatch.api.dependencies import TENANT, After, CallerDep, ContextDep, Limit
from midwatch.model.page import PAGE_SIZE, Page
from midwatch.model.secrets.types import EnvFile, Imported, NewSecret, SecretInfo, TaskInventory
from midwatch.service.secrets import inventory, secret_store

router = APIRouter(prefix=TENANT, tags=["secrets"])


@router.get("/secrets")
def list_secrets(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[SecretInfo]:
    """The tenant's secrets and the shared ones, without their values."""
    return secret_store.listed(ctx, caller, tenant, after, limit)


@router.post("/secrets")
def import_secrets(ctx: ContextDep, caller: CallerDep, tenant: str, file: EnvFile) -> Imported:
    """Set the secrets of a `.env` file, all or none."""
    return secret_store.import_env(ctx, caller, tenant, file)


@router.put("/secrets/{name}")
def set_secret(
    ctx: ContextDep, caller: CallerDep, tenant: str, name: str, secret: NewSecret
) -> SecretInfo:
    """Set or replace a secret. Live runs use the new value from their next request."""
    return secret_store.put(ctx, caller, tenant, name, secret)


@router.delete("/secrets/{name}", status_code=204)
def remove_secret(
    ctx: ContextDep, caller: CallerDep, tenant: str, name: str, shared: bool = False
) -> None:
    """Remove a secret. Live runs lose it too."""
    secret_store.remove(ctx, caller, tenant, name, shared=shared)


@router.get("/inventory")
def list_inventory(
    ctx: ContextDep, caller: CallerDep, tenant: str, after: After = None, limit: Limit = PAGE_SIZE
) -> Page[TaskInventory]:
    """For each task, the secrets that it could use and the real credentials that it could read."""
    return inventory.inventory(ctx, caller, tenant, after, limit)
