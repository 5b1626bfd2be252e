"""Who may do what."""

from dataclasses import dataclass
from enum import StrEnum

from midwatch.model.errors import Forbidden


class Role(StrEnum):
    OPERATOR = "operator"
    OWNER = "owner"
    DEVELOPER = "developer"
    BILLING = "billing"

    @property
    def spans_tenants(self) -> bool:
        return self in (Role.OPERATOR, Role.BILLING)


class Right(StrEnum):
    """Each value ends the sentence "This key may not ..."."""

    READ = "read tasks, runs and files"
    WORK = "apply tasks, start runs or change files"
    APPROVE = "approve code or decide gates"
    CONFIGURE = "change secrets, channels or keys, or prune files"
    USAGE = "read usage"
    OPERATE = "operate the installation"


RIGHTS: dict[Role, frozenset[Right]] = {
    Role.OPERATOR: frozenset(Right),
    Role.OWNER: frozenset(Right) - {Right.OPERATE},
    Role.DEVELOPER: frozenset({Right.READ, Right.WORK, Right.USAGE}),
    Role.BILLING: frozenset({Right.USAGE}),
}


@dataclass(frozen=True)
class Tenant:
    """The id is never used again, so a new tenant of the same name inherits nothing."""

    id: str
    name: str
    tier: str
    billing_id: str | None = None
    suspended: bool = False


@dataclass(frozen=True)
class Caller:
    actor: str  # How the audit log names this caller.
    role: Role
    tenant: str | None = None  # The name of the tenant that the key belongs to.
    key_id: str | None = None

    @property
    def sees_all_tenants(self) -> bool:
        return self.role.spans_tenants

    def may(self, right: Right) -> bool:
        return right in RIGHTS[self.role]

    def require(self, right: Right) -> None:
        if not self.may(right):
            roles = " or ".join(role for role, rights in RIGHTS.items() if right in rights)
            raise Forbidden(
                f"A key with the role {self.role} may not {right}; use one with the role {roles}."
            )
