"""The access check with which every use case on a tenant's data begins."""

from midwatch.model.access import Caller, Right, Tenant
from midwatch.model.errors import Forbidden, NotFound
from midwatch.model.names import DEFAULT_TENANT, OWN_TENANT, check_name
from midwatch.records import tenants
from midwatch.service.context import Context


def tenant(ctx: Context, caller: Caller, name: str, right: Right) -> Tenant:
    """The tenant of that name, if the caller has this right over it."""
    caller.require(right)
    if name == OWN_TENANT:
        name = caller.tenant or DEFAULT_TENANT
    # Before the look-up, so that the answer does not tell which other tenants exist.
    if not caller.sees_all_tenants and name != caller.tenant:
        raise Forbidden(f"This key works only for the tenant {caller.tenant}; leave out --tenant.")
    with ctx.db.read() as tx:
        found = tenants.find(tx, check_name("tenant", name))
    if found is None:
        raise NotFound(f"There is no tenant {name}; `midwatch tenant ls` lists them.")
    return found
