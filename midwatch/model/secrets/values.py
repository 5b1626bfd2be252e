"""A stored secret, and what its value holds for each kind. No message here quotes a value."""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import Destination, host_matches, normal_host, split_port
from midwatch.model.secrets.types import Hash, Kind, Place

POSTGRES_PORT = 5432
POSTGRES_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
_GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"


@dataclass(frozen=True)
class Signature:
    header: str = "X-Signature"
    hash: Hash = Hash.SHA256
    prefix: str = ""


@dataclass(frozen=True)
class Secret:
    """All of it is sealed together, so that write access to the database cannot rebind it."""

    name: str
    kind: Kind
    value: str = field(repr=False)
    hosts: tuple[str, ...]  # Patterns, each perhaps with a port.
    places: tuple[Place, ...]
    length: int  # The placeholder's length, kept when a new value has the same prefix.
    signature: Signature = Signature()
    shared: bool = False
    any_route: bool = False
    access_token: str = field(default="", repr=False)  # The latest OAuth access token.

    @property
    def in_bodies(self) -> bool:
        return self.kind == Kind.OAUTH or Place.BODY in self.places

    def bound_to(self, destination: Destination) -> bool:
        return any(
            host_matches(pattern.strip("[]"), destination.host) and port in (None, destination.port)
            for pattern, port in map(split_port, self.hosts)
        )


class AwsKey(NamedTuple):
    id: str
    secret: str
    session_token: str | None


class OAuthGrant(NamedTuple):
    refresh_token: str
    client_secret: str | None
    token_url: SplitResult | None
    document: dict[str, object] | None  # The JSON that it came in, if it did.


class PostgresLogin(NamedTuple):
    password: str
    user: str | None
    url: SplitResult | None  # The URL that it came in, if it did.

    @property
    def declines_tls(self) -> bool:
        return self.url is not None and ("sslmode", "disable") in parse_qsl(self.url.query)


def aws_key(value: str) -> AwsKey:
    match = re.fullmatch(r"([!-.0-9;-~]+):([^\s:]+)(?::([!-~]+))?", value)
    if not match:
        raise Invalid("The value is not an AWS key; give it as KEY_ID:SECRET.")
    return AwsKey(*match.groups())


def webhook_url(value: str) -> SplitResult:
    url = _https_url(value, "The value")
    if url.username or not (url.path.strip("/") or url.query):
        raise Invalid(
            "The secret of this URL is not in its path or query; store the key itself, "
            "with --kind plain."
        )
    return url


def oauth_grant(value: str) -> OAuthGrant:
    """A bare refresh token, or JSON as in Google's `token.json`."""
    if not value.startswith("{"):
        return OAuthGrant(value, None, None, None)
    try:
        document = json.loads(value)
    except (ValueError, RecursionError):
        raise Invalid("The value starts like JSON but is not valid JSON; correct it.") from None
    google = str(document.get("client_id")).endswith(".apps.googleusercontent.com")
    token, secret = document.get("refresh_token"), document.get("client_secret") or ""
    url = document.get("token_uri") or document.get("token_url")
    url = url or (_GOOGLE_TOKEN_URL if google else "")
    if not (token and all(isinstance(v, str) and v.isprintable() for v in (token, secret, url))):
        raise Invalid(
            "The JSON needs a refresh_token, and client_secret and token_uri must be text; "
            "correct it."
        )
    return OAuthGrant(
        token, secret or None, _https_url(url, "token_uri") if url else None, document
    )


def postgres_login(value: str) -> PostgresLogin:
    """A connection URL, or a bare password."""
    if not POSTGRES_URL.match(value):
        return PostgresLogin(value, None, None)
    url = _url(value)
    if url is None or not (url.username and url.password):
        raise Invalid(
            "The value is not a URL like postgresql://USER:PASSWORD@HOST/DATABASE; correct it, "
            "and percent-encode any / ? or # in the password."
        )
    return PostgresLogin(unquote(url.password), unquote(url.username), url)


def authority(url: SplitResult, default_port: int | None = None) -> str:
    """The host of a checked URL, as a secret is bound to it."""
    host, port = normal_host(url.hostname or ""), url.port or default_port
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _https_url(text: str, what: str) -> SplitResult:
    url = _url(text)
    if url is None or url.scheme != "https" or not re.fullmatch(r"[!-~]+", text):
        raise Invalid(f"{what} is not a URL that starts with https://; correct it.")
    return url


def _url(text: str) -> SplitResult | None:
    try:
        url = urlsplit(text)
        authority(url)
    except (ValueError, Invalid):
        return None
    return url
