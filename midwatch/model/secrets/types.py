"""API types for secrets. A value is accepted but never returned."""

from enum import StrEnum
from typing import NotRequired

from typing_extensions import TypedDict


class Kind(StrEnum):
    PLAIN = "plain"
    URL = "url"
    OAUTH = "oauth"
    AWS = "aws"
    HMAC = "hmac"
    POSTGRES = "postgres"
    MAIL = "mail"
    JWT = "jwt"


class Place(StrEnum):
    """Where in a request a placeholder is swapped."""

    HEADER = "header"
    QUERY = "query"
    PATH = "path"
    BODY = "body"


class Hash(StrEnum):
    SHA1 = "sha1"
    SHA256 = "sha256"
    SHA384 = "sha384"
    SHA512 = "sha512"


class NewSecret(TypedDict):
    """What is left out stays as it was, or for a new secret follows from its name and value."""

    value: str
    kind: NotRequired[Kind | None]
    hosts: NotRequired[list[str] | None]
    places: NotRequired[list[Place] | None]
    header: NotRequired[str | None]
    hash: NotRequired[Hash | None]
    prefix: NotRequired[str | None]
    issuer: NotRequired[str | None]
    subject: NotRequired[str | None]
    shared: NotRequired[bool]
    any_route: NotRequired[bool]


class SecretInfo(TypedDict):
    name: str
    kind: str
    hosts: list[str]
    places: list[str]
    shared: bool
    set_at: str
    set_by: str


class EnvFile(TypedDict):
    name: str  # For messages.
    text: str
    hosts: NotRequired[list[str]]  # For secrets that have no default host.
    only: NotRequired[list[str]]


class Skipped(TypedDict):
    name: str
    reason: str


class Imported(TypedDict):
    imported: list[SecretInfo]
    skipped: list[Skipped]


class UsableSecret(TypedDict):
    name: str
    kind: str | None  # Null if the task names a secret that is not set.
    hosts: list[str]
    shared: bool


class RawCredential(TypedDict):
    """A real credential that a job can read, since it does not go through the gateway."""

    source: str  # `workspace`, `env`, `params` or `command`.
    path: str | None
    name: str


class TaskInventory(TypedDict):
    task: str
    secrets: list[UsableSecret]
    raw: list[RawCredential]
