"""Setting, listing and removing secrets, and granting them to an attempt."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from secrets import token_hex
from zoneinfo import ZoneInfo

from midwatch.gateway.credentials.broker import Credentials
from midwatch.gateway.credentials.meter import MeterConfig
from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Damaged, Invalid, NotFound, OverLimit
from midwatch.model.llm.prices import Prices
from midwatch.model.names import check_variable, nearest
from midwatch.model.network.addresses import mapped_hosts
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.network.policy import Policy
from midwatch.model.page import PAGE_SIZE, Page, page_of
from midwatch.model.runs.run import Attempt
from midwatch.model.secrets import rsa_keys
from midwatch.model.secrets.envfile import read_env
from midwatch.model.secrets.fit import misfit
from midwatch.model.secrets.parse import define, select_secrets
from midwatch.model.secrets.types import EnvFile, Imported, Kind, NewSecret, SecretInfo
from midwatch.model.secrets.values import Secret
from midwatch.model.task import TaskSpec
from midwatch.model.units import format_time
from midwatch.records import runs, secrets, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.secrets import SHARED, SecretRow
from midwatch.service import access
from midwatch.service.audit import audit_log
from midwatch.service.billing.model_spend import AttemptSpending
from midwatch.service.context import Context
from midwatch.service.secrets.vault import AttemptVault, seal, unseal

MAX_SECRETS = 1000  # Per tenant.


def put(ctx: Context, caller: Caller, tenant_name: str, name: str, given: NewSecret) -> SecretInfo:
    """Once this returns, no request starts with the value that it replaced."""
    tenant, owner = _owner(ctx, caller, tenant_name, given.get("shared", False))
    with ctx.db.write(tenant.id) as tx:
        in_use = bool(secrets.usable(tx, tenant.id, [check_variable(name)]))
        secret = define(name, given, _existing(ctx, tx, owner, name))
        if not secret.hosts:
            raise Invalid(f"Midwatch does not know where {name} may be sent; add --host HOST.")
        info = _store(ctx, tx, caller, tenant, owner, secret)
    if in_use:
        time.sleep(FRESHNESS)
    return info


def import_env(ctx: Context, caller: Caller, tenant_name: str, file: EnvFile) -> Imported:
    """All or none. A secret with no known host is stored, and goes nowhere until it has one."""
    tenant, owner = _owner(ctx, caller, tenant_name, shared=False)
    chosen, skipped = select_secrets(read_env(file["text"], file["name"]), file.get("only", []))
    imported = []
    with ctx.db.write(tenant.id) as tx:
        in_use = bool(secrets.usable(tx, tenant.id))
        for name, given in chosen.items():
            try:
                secret = _from_file(
                    name, given, _existing(ctx, tx, owner, check_variable(name)), file
                )
            except Invalid as error:
                raise Invalid(f"{file['name']}, {name[:128]}: {error}") from None
            imported.append(_store(ctx, tx, caller, tenant, owner, secret))
    if in_use:
        time.sleep(FRESHNESS)
    return {"imported": imported, "skipped": skipped}


def listed(
    ctx: Context, caller: Caller, tenant_name: str, after: str | None = None, limit: int = PAGE_SIZE
) -> Page[SecretInfo]:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        rows = secrets.usable(tx, tenant.id)
    names = sorted(name for name in rows if name > (after or ""))[: limit + 1]
    items = [_info(rows[name], unseal(ctx, rows[name])) for name in names]
    return page_of(items, limit, lambda item: item["name"])


def remove(
    ctx: Context, caller: Caller, tenant_name: str, name: str, *, shared: bool = False
) -> None:
    """Once this returns, no request starts with the secret."""
    tenant, owner = _owner(ctx, caller, tenant_name, shared)
    with ctx.db.write(tenant.id) as tx:
        row = secrets.find(tx, owner, check_variable(name))
        if row is None:
            raise _not_found(name, secrets.usable(tx, tenant.id), shared)
        secrets.remove(tx, row)
        detail = {"name": name, "shared": shared}
        audit_log.record(ctx, tx, tenant.id, caller.actor, "secret.removed", detail)
    time.sleep(FRESHNESS)


def missing(tx: Transaction, tenant_id: str, names: Iterable[str]) -> list[str]:
    """The names that neither the tenant nor the operator has set."""
    wanted = list(dict.fromkeys(names))
    found = secrets.usable(tx, tenant_id, wanted) if wanted else {}
    return [name for name in wanted if name not in found]


def misfits(ctx: Context, tenant_id: str, spec: TaskSpec) -> list[str]:
    """A warning for each of the task's secrets that cannot work with its rules."""
    if not spec.secrets:
        return []
    with ctx.db.read() as tx:
        rows = secrets.usable(tx, tenant_id, spec.secrets)
    policy, found = Policy.of(spec), []
    for row in rows.values():
        with suppress(Damaged):  # The run reports that.
            found.append(misfit(unseal(ctx, row), policy))
    return list(filter(None, found))


def credentials_for(ctx: Context, attempt: Attempt) -> Credentials:
    with ctx.db.read() as tx:
        run = runs.fence(tx, attempt)
        spec = tasks.revision(tx, attempt.tenant_id, run.digest or "").spec
        tenant = tenants.get(tx, attempt.tenant_id)
    zone = ZoneInfo(spec.timezone or "UTC") if spec.guardrails.prompt else None
    prices = Prices(ctx.settings.model_prices)
    config = MeterConfig(spec.has_budget, spec.refuses_unmetered, zone, prices)
    vault, spending = AttemptVault(ctx, attempt, spec.secrets), AttemptSpending(ctx, attempt, spec)
    spending.take_over()
    mapped = mapped_hosts(ctx.settings.egress_hosts, tenant.name)
    return Credentials(vault, spending, config, lambda to: (to.host, to.port) in mapped)


def _owner(ctx: Context, caller: Caller, tenant_name: str, shared: bool) -> tuple[Tenant, str]:
    """A shared key's changes go into the audit log of the tenant that the operator acts for."""
    tenant = access.tenant(ctx, caller, tenant_name, Right.OPERATE if shared else Right.CONFIGURE)
    return tenant, SHARED if shared else tenant.id


def _existing(ctx: Context, tx: Transaction, owner: str, name: str) -> Secret | None:
    try:
        row = secrets.find(tx, owner, name)
        return unseal(ctx, row) if row else None
    except Damaged:
        return None  # Setting the secret again repairs it.


def _from_file(name: str, given: NewSecret, before: Secret | None, file: EnvFile) -> Secret:
    """`--host` is for the secrets that have none, or for just those that `--only` names."""
    secret = define(name, given, before)
    if file.get("hosts") and (file.get("only") or not secret.hosts):
        return define(name, {**given, "hosts": file["hosts"]}, before)
    return secret


def _store(
    ctx: Context, tx: Transaction, caller: Caller, tenant: Tenant, owner: str, secret: Secret
) -> SecretInfo:
    if secret.kind == Kind.JWT and not secret.dummy_key:
        secret = replace(secret, dummy_key=rsa_keys.generate())
    tenant_id, sealed = None if owner == SHARED else owner, seal(ctx, owner, secret)
    row = SecretRow(
        owner, secret.name, tenant_id, sealed, token_hex(8), ctx.now(), caller.actor, None
    )
    secrets.put(tx, row)
    if secrets.count(tx, owner) > MAX_SECRETS:
        raise OverLimit(f"A tenant has at most {MAX_SECRETS} secrets; remove some first.")
    info = _info(row, secret)
    detail = {key: value for key, value in info.items() if not key.startswith("set_")}
    audit_log.record(ctx, tx, tenant.id, caller.actor, "secret.set", detail)
    return info


def _info(row: SecretRow, secret: Secret) -> SecretInfo:
    return {
        "name": row.name,
        "kind": secret.kind,
        "hosts": list(secret.hosts),
        "places": list(secret.places) if secret.kind == Kind.PLAIN else [],
        "shared": secret.shared,
        "set_at": format_time(row.set_at),
        "set_by": "operator" if secret.shared else row.set_by,
    }


def _not_found(name: str, known: dict[str, SecretRow], shared: bool) -> NotFound:
    if name in known:
        flag = "leave out" if shared else "an operator can add"
        return NotFound(f"{name} is {'not ' if shared else ''}a shared key; {flag} --shared.")
    close = nearest(name, known)
    hint = f"did you mean {close}?" if close else "`midwatch secret ls` lists them."
    return NotFound(f"There is no secret {name}; {hint}")
