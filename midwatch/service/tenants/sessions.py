"""Signing in to the console. A session stands for an API key, and ends when that is revoked."""

import hashlib
import secrets
from dataclasses import replace
from datetime import timedelta

from midwatch.model.access import Caller, Right, Role
from midwatch.model.errors import Unauthenticated
from midwatch.model.names import OWN_TENANT
from midwatch.records import sign_ins, tenants
from midwatch.records.sign_ins import Kind, SignIn
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.context import Context
from midwatch.service.tenants import api_keys

LIFETIMES: dict[Kind, timedelta] = {"link": timedelta(minutes=10), "session": timedelta(days=30)}

_SCOPE = "sign-ins"


def new_link(ctx: Context, caller: Caller, tenant_name: str) -> str:
    """The token of a one-time link. An operator who names a tenant gets only an owner's rights
    over it, so that such a link can be handed to that tenant."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.USAGE)
    confined = caller.role is Role.OPERATOR and tenant_name != OWN_TENANT
    return _issue(ctx, "link", caller.key_id or "", tenant.id if confined else None)


def with_link(ctx: Context, token: str) -> str:
    """Redeem a one-time link, and return a session token."""
    with ctx.db.write(_SCOPE) as tx:
        link = sign_ins.find(tx, "link", _hash(token), ctx.now())
        if link is None:
            raise Unauthenticated("That link is used up or too old; run `midwatch console` again.")
        sign_ins.remove(tx, link.sha256)
    return _begin(ctx, _caller(ctx, link), link.tenant_id, "link")


def with_key(ctx: Context, key: str) -> str:
    return _begin(ctx, api_keys.authenticate(ctx, key.strip()), None, "key")


def caller_of(ctx: Context, token: str) -> Caller:
    with ctx.db.read() as tx:
        session = sign_ins.find(tx, "session", _hash(token), ctx.now())
    if session is None:
        raise Unauthenticated("You are not signed in; sign in first.")
    return _caller(ctx, session)


def sign_out(ctx: Context, token: str) -> None:
    with ctx.db.write(_SCOPE) as tx:
        sign_ins.remove(tx, _hash(token))


def _begin(ctx: Context, caller: Caller, tenant_id: str | None, by: str) -> str:
    tenant = access.tenant(ctx, caller, OWN_TENANT, Right.USAGE)
    with ctx.db.write(tenant.id) as tx:
        audit_log.record(ctx, tx, tenant.id, caller.actor, "console.signed_in", {"by": by})
    return _issue(ctx, "session", caller.key_id or "", tenant_id)


def _issue(ctx: Context, kind: Kind, key_id: str, tenant_id: str | None) -> str:
    token, now = secrets.token_urlsafe(32), ctx.now()
    with ctx.db.write(_SCOPE) as tx:
        sign_ins.insert(
            tx, SignIn(_hash(token), kind, key_id, tenant_id, now + LIFETIMES[kind]), now
        )
    return token


def _caller(ctx: Context, sign_in: SignIn) -> Caller:
    caller = api_keys.caller_of(ctx, sign_in.key_id)
    if sign_in.tenant_id is None:
        return caller
    with ctx.db.read() as tx:
        return replace(caller, role=Role.OWNER, tenant=tenants.get(tx, sign_in.tenant_id).name)


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
