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
MAIL_URL = re.compile(r"(smtp|imap)(s?)(?:\+(\w+))?://")
GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"


class MailService(NamedTuple):
    protocol: str  # `smtp` or `imap`.
    implicit_tls: bool  # Otherwise STARTTLS.


MAIL_PORTS = {
    **dict.fromkeys((25, 587, 2525, 2587), MailService("smtp", False)),
    **dict.fromkeys((465, 2465), MailService("smtp", True)),
    143: MailService("imap", False),
    993: MailService("imap", True),
}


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
    issuer: str = ""  # The only `iss` that a bare private key signs. Empty means any.
    subject: str = ""  # The one user whom a JWT may name in `sub`, besides its issuer.
    dummy_key: str = field(default="", repr=False)  # What jobs sign their JWTs with, in PEM.

    @property
    def in_bodies(self) -> bool:
        return self.kind == Kind.OAUTH or Place.BODY in self.places

    def bound_to(self, destination: Destination) -> bool:
        return any(
            host_matches(pattern.strip("[]"), destination.host) and port in (None, destination.port)
            for pattern, port in map(split_port, self.hosts)
        )

    def mail_service(self, port: int) -> MailService | None:
        """What a mail password logs in to there. An unusual port must be the one of its URL."""
        if self.kind != Kind.MAIL:
            return None
        scheme, url = MAIL_URL.match(self.value), mail_login(self.value).url
        if scheme and url and url.port == port and port not in MAIL_PORTS:
            return MailService(scheme[1], bool(scheme[2]) or scheme[3] == "ssl")
        return MAIL_PORTS.get(port)

    def logs_in_on(self, port: int) -> bool:
        """Whether the gateway uses it on a raw connection to that port of a bound host."""
        if self.kind == Kind.POSTGRES:
            return port == POSTGRES_PORT or any(host.endswith(f":{port}") for host in self.hosts)
        return self.mail_service(port) is not None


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


class MailLogin(NamedTuple):
    password: str
    user: str | None
    url: SplitResult | None  # The URL that it came in, if it did.


class SigningKey(NamedTuple):
    pem: str
    account: dict[str, str] | None  # The service-account file that it came in, if it did.
    token_url: SplitResult | None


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
    url = url or (GOOGLE_TOKEN_URL if google else "")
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


def mail_login(value: str) -> MailLogin:
    """A URL such as `smtps://USER:PASSWORD@HOST`, or a bare password."""
    login = MailLogin(value, None, None)
    if MAIL_URL.match(value):
        url = _url(value)
        if url is None or not (url.username and url.password):
            raise Invalid(
                "The value is not a URL like smtp://USER:PASSWORD@HOST:PORT; correct it, and "
                "percent-encode any / ? or # in the password."
            )
        login = MailLogin(unquote(url.password), unquote(url.username), url)
    if re.search(r"[\0\r\n]", login.password + (login.user or "")):
        raise Invalid("A mail login cannot hold a line break; give only the password, or a URL.")
    return login


def signing_key(value: str) -> SigningKey:
    """A Google service-account file, or a bare private key in PEM."""
    if "{" not in value:
        return SigningKey(value.replace("\\n", "\n"), None, None)
    try:
        fields = json.loads(value, strict=False).items()
    except (ValueError, RecursionError, AttributeError):
        raise Invalid(
            "The key file is not valid JSON; give it as it was downloaded, with nothing around it."
        ) from None
    account = {name: text for name, text in fields if isinstance(text, str)}
    if not (account.get("private_key") and account.get("client_email")):
        raise Invalid(
            "The JSON needs a private_key and a client_email; give the service account's key "
            "file as it was downloaded."
        )
    url = _https_url(account.setdefault("token_uri", GOOGLE_TOKEN_URL), "token_uri")
    return SigningKey(account["private_key"], account, url)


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
