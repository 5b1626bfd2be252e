"""API keys: who a request comes from."""

import hashlib
import secrets
from dataclasses import replace

from midwatch.model.access import Caller, Right, Role, Tenant
from midwatch.model.errors import Conflict, Invalid, NotFound, Unauthenticated
from midwatch.model.names import DEFAULT_TENANT
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.tenants import KeyInfo, NewKey
from midwatch.model.units import format_time
from midwatch.records import keys
from midwatch.records.keys import Key
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context

# The caller for commands on the server, which hold the master key and need no API key.
INSTALLATION = Caller(audit_log.SYSTEM, Role.OPERATOR)


def authenticate(ctx: Context, key: str) -> Caller:
    with ctx.db.read() as tx:
        return _caller(keys.find(tx, sha256=digest(key)))


def digest(key: str) -> bytes:
    # A key is 256 random bits, so a slow hash would add no protection.
    return hashlib.sha256(key.encode(errors="replace")).digest()


def caller_of(ctx: Context, key_id: str) -> Caller:
    """The key's caller, looked up on each use so that revoking the key ends its sessions."""
    with ctx.db.read() as tx:
        return _caller(keys.find(tx, id=key_id))


def create(
    ctx: Context, caller: Caller, tenant_name: str | None, role: Role, label: str | None = None
) -> NewKey:
    """Create a key for that tenant, or with None one that spans all tenants."""
    audit_tenant = _audit_tenant(ctx, caller, tenant_name)
    if role.spans_tenants and tenant_name:
        raise Invalid(f"A key with the role {role} spans all tenants; do not name a tenant.")
    if not role.spans_tenants and not tenant_name:
        raise Invalid(f"A key with the role {role} belongs to one tenant; name the tenant.")
    if label is not None and not (label.isprintable() and 0 < len(label) <= 80):
        raise Invalid("That label is not one line of up to 80 characters; give one that is.")
    key = Key(secrets.token_hex(6), None, None, role, label, ctx.now(), None)
    if tenant_name:
        key = replace(key, tenant_id=audit_tenant.id, tenant=audit_tenant.name)
    text = f"mw_{key.id}_{secrets.token_hex(32)}"
    with ctx.db.write(audit_tenant.id) as tx:
        keys.insert(tx, key, digest(text))
        detail = {"key": key.id, "role": role, "label": label}
        audit_log.record(ctx, tx, audit_tenant.id, caller.actor, "key.created", detail)
    return {**_info(key), "key": text}


def page(
    ctx: Context,
    caller: Caller,
    tenant_name: str | None,
    after: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[KeyInfo]:
    audit_tenant = _audit_tenant(ctx, caller, tenant_name)
    with ctx.db.read() as tx:
        found = keys.of_tenant(tx, audit_tenant.id if tenant_name else None, after or "", limit + 1)
    return page_of([_info(key) for key in found], limit, lambda key: key["id"])


def revoke(ctx: Context, caller: Caller, key_id: str) -> KeyInfo:
    caller.require(Right.CONFIGURE)
    with ctx.db.read() as tx:
        key = keys.find(tx, id=key_id) if key_id.isalnum() else None
    if key is None or not (caller.sees_all_tenants or key.tenant == caller.tenant):
        raise NotFound("There is no key with that id; `midwatch key ls` lists them.")
    if key.revoked_at:
        return _info(key)
    audit_tenant, now = _audit_tenant(ctx, caller, key.tenant), ctx.now()
    with ctx.db.write(audit_tenant.id) as tx:
        if keys.live_operators(tx) == [key.id]:
            raise Conflict(
                "That is the last operator key; first make another with "
                "`midwatch key create --role operator`."
            )
        keys.revoke(tx, key.id, now)
        audit_log.record(ctx, tx, audit_tenant.id, caller.actor, "key.revoked", {"key": key.id})
    return _info(replace(key, revoked_at=now))


def _audit_tenant(ctx: Context, caller: Caller, tenant_name: str | None) -> Tenant:
    """The tenant in whose audit log the key appears."""
    if tenant_name:
        return access.tenant(ctx, caller, tenant_name, Right.CONFIGURE)
    return access.tenant(ctx, caller, DEFAULT_TENANT, Right.OPERATE)


def _caller(key: Key | None) -> Caller:
    if key is None or key.revoked_at:
        raise Unauthenticated(
            "The API key is unknown or was revoked; get a new one, and run `midwatch login URL`."
        )
    actor = f"key:{key.id} ({key.label})" if key.label else f"key:{key.id}"
    return Caller(actor, key.role, key.tenant, key.id)


def _info(key: Key) -> KeyInfo:
    return {
        "id": key.id,
        "role": key.role,
        "tenant": key.tenant,
        "label": key.label,
        "created_at": format_time(key.created_at),
        "revoked_at": format_time(key.revoked_at) if key.revoked_at else None,
    }
