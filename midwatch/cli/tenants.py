"""Commands: tenants and keys."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from midwatch.cli.framework import Invocation, command, group, local_time, say, table
from midwatch.model.access import Role
from midwatch.model.errors import Forbidden, Invalid

if TYPE_CHECKING:
    from midwatch.model.tenants import KeyInfo, TenantInfo, TierInfo

app = typer.Typer()
tenant = group(app, "tenant", "Tenants and their tiers.", example="midwatch tenant ls")
key = group(app, "key", "API keys.", example="midwatch key create --role developer")

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")]
_TIER_HELP = "One of those that `midwatch tenant tiers` lists."
_BILLING_ID_HELP = "The customer's id in the billing system."


@command(tenant, "create", example="midwatch tenant create acme --tier pro --billing-id cus_4Qx")
def create_tenant(
    cli: Invocation,
    name: _Name,
    tier: Annotated[str, typer.Option("--tier", metavar="TIER", help=_TIER_HELP)],
    billing_id: Annotated[str | None, typer.Option(metavar="ID", help=_BILLING_ID_HELP)] = None,
) -> None:
    """Make a tenant."""
    cli.show(cli.client.tenants.create(name, tier, billing_id), _tenant_lines)
    if not cli.json:
        say(f"Give it a key with `midwatch key create --role owner --tenant {name}`.")


@command(tenant, "ls", example="midwatch tenant ls")
def list_tenants(cli: Invocation) -> None:
    """List the tenants."""
    cli.show(cli.client.tenants.list(), lambda tenants: _tenant_lines(*tenants))


@command(tenant, example="midwatch tenant tiers")
def tiers(cli: Invocation) -> None:
    """List the tiers and their limits."""
    cli.show(cli.client.tenants.tiers(), _tier_lines)


@command(tenant, "set-tier", example="midwatch tenant set-tier acme power")
def set_tier(
    cli: Invocation,
    name: _Name,
    tier: Annotated[str, typer.Argument(metavar="TIER", help=_TIER_HELP)],
) -> None:
    """Change a tenant's tier, from its next run on."""
    cli.show(cli.client.tenants.set_tier(name, tier), _tenant_lines)


@command(tenant, "set-billing-id", example="midwatch tenant set-billing-id acme cus_4Qx")
def set_billing_id(
    cli: Invocation,
    name: _Name,
    billing_id: Annotated[
        str, typer.Argument(metavar="ID", help=f'{_BILLING_ID_HELP} "" is none.')
    ],
) -> None:
    """Set the customer id that a tenant's usage is billed to from now on."""
    cli.show(cli.client.tenants.set_billing_id(name, billing_id or None), _tenant_lines)


@command(tenant, example="midwatch tenant suspend acme")
def suspend(cli: Invocation, name: _Name) -> None:
    """Cancel a tenant's runs, and refuse new ones. Its files and keys stay."""
    cli.show(cli.client.tenants.suspend(name), _tenant_lines)


@command(tenant, example="midwatch tenant resume acme")
def resume(cli: Invocation, name: _Name) -> None:
    """Let a suspended tenant run again."""
    cli.show(cli.client.tenants.resume(name), _tenant_lines)


@command(tenant, "rm", example="midwatch tenant rm acme")
def remove(
    cli: Invocation,
    name: _Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask at a terminal.")] = False,
) -> None:
    """Permanently erase a tenant's files, tasks, runs, secrets and keys. Its usage stays."""
    if cli.interactive and not yes:
        question = f"Erase {name!r} with all its files? This cannot be undone."
        typer.confirm(question, abort=True, err=True)
    cli.show(cli.client.tenants.remove(name), lambda gone: [f"Removed {gone['name']}."])


@command(key, "create", example="midwatch key create --role owner --tenant acme --label laptop")
def create_key(
    cli: Invocation,
    role: Annotated[Role, typer.Option(help="Operator and billing keys span all tenants.")],
    label: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Names the key in the audit log.")
    ] = None,
) -> None:
    """Make an API key. It is shown only once."""
    if role.spans_tenants and cli.tenant:
        raise Invalid(
            f"A key with the role {role} spans all tenants; leave out --tenant, or choose the "
            "role owner or developer."
        )
    new = cli.client.keys.create(role, label)
    if not cli.json:
        scope = f"the tenant {new['tenant']}" if new["tenant"] else "all tenants"
        say(f"Key {new['id']} has the role {role} for {scope}. It is shown only once:")
    cli.show(new, lambda new: [new["key"]])


@command(key, "ls", example="midwatch key ls --tenant acme")
def list_keys(cli: Invocation) -> None:
    """List the tenant's keys. An operator who names no tenant also sees those that span all."""
    keys = cli.client.keys.list()
    if not cli.tenant:
        with suppress(Forbidden):
            keys += cli.client.keys.list(spanning=True)
    cli.show(sorted(keys, key=lambda key: key["created_at"]), lambda keys: _key_lines(*keys))


@command(key, example="midwatch key revoke 3f9a1c0b72de")
def revoke(cli: Invocation, key_id: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Revoke a key immediately."""
    cli.show(cli.client.keys.revoke(key_id), _key_lines)


def _tenant_lines(*tenants: "TenantInfo") -> Iterable[str]:
    return table(
        ("tenant", "tier", "billing id", "state"),
        (
            (t["name"], t["tier"], t["billing_id"], "suspended" if t["suspended"] else "active")
            for t in tenants
        ),
    )


def _tier_lines(tiers: "list[TierInfo]") -> Iterable[str]:
    columns = [["unlimited" if v is None else v for v in tier.values()] for tier in tiers]
    return table((), zip(["", *list(tiers[0])[1:]], *columns, strict=True))


def _key_lines(*keys: "KeyInfo") -> Iterable[str]:
    return table(
        ("id", "role", "tenant", "label", "created", "revoked"),
        (
            (
                *(key["id"], key["role"], key["tenant"] or "(all)", key["label"]),
                *(local_time(key["created_at"]), local_time(key["revoked_at"])),
            )
            for key in keys
        ),
    )
