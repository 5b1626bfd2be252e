"""What a job holds in place of each secret."""

import json
import re
from base64 import b32encode
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl, unquote, urlencode

from midwatch.model.secrets import values
from midwatch.model.secrets.key_patterns import MARKER, known_prefix
from midwatch.model.secrets.types import Kind
from midwatch.model.secrets.values import Secret

_MIN_TAG_LENGTH, _MAX_LENGTH = 12, 256
_USUAL_LENGTH = 40
# Webhook path segments that are not secret. They are kept, so `allow` rules can match them.
_KEPT_PATH = re.compile(r"(?:/(?:api|services|(?:web)?hooks?|workflows|triggers|v\d)(?=/[^/]))*")
# The job's client connects to the gateway, so it does not get the server's login options.
_LOGIN_OPTIONS = re.compile(r"ssl.*|channel_binding|require_auth|password")
_PUBLIC_OAUTH_FIELDS = {"type", "client_id", "token_uri", "token_url", "scope", "scopes", "account"}


@dataclass(frozen=True)
class Grant:
    """A secret as one tenant's jobs see it."""

    secret: Secret
    revision: str  # Changes whenever someone sets the secret.
    seed: bytes  # A keyed hash of the name, so the placeholder tells nothing of the value.
    placeholder: str

    def part(self, letter: str) -> str:
        """The placeholder for one more part of a secret that has several."""
        return _filled(MARKER + letter, self.seed, _USUAL_LENGTH)

    @property
    def client_secret(self) -> str:
        return self.part("0")

    @property
    def access_token(self) -> str:
        return self.part("1")

    @property
    def aws_key_id(self) -> str:
        return _filled("AKIA" + MARKER, self.seed, 20).upper()

    @property
    def webhook_path(self) -> str:
        kept = _KEPT_PATH.match(values.webhook_url(self.secret.value).path)
        return f"{kept[0] if kept else ''}/{self.placeholder}"

    @cached_property
    def markers(self) -> tuple[bytes, ...]:
        """The placeholder strings whose presence in a request selects this secret."""
        more = {Kind.AWS: [self.aws_key_id], Kind.OAUTH: [self.client_secret, self.access_token]}
        return tuple(text.encode() for text in (self.placeholder, *more.get(self.secret.kind, ())))

    def replacements(self) -> dict[str, str]:
        """Each real string that must not reach the job, with what the job sees instead."""
        value = self.secret.value
        match self.secret.kind:
            case Kind.AWS:
                key = values.aws_key(value)
                found = {
                    key.id: self.aws_key_id,
                    key.secret: self.placeholder,
                    key.session_token: self.part("0"),
                }
            case Kind.URL:
                url = values.webhook_url(value)
                segments = [*url.path.split("/"), *map(unquote, url.path.split("/"))]
                # Telegram's segment is `bot123:TOKEN`.
                parts = [part for segment in segments for part in segment.split(":")]
                pieces = [*segments, *parts, *(value for _, value in parse_qsl(url.query))]
                # A piece without a digit is a word such as "messages", and no token.
                found = {p: self.placeholder for p in pieces if len(p) >= 16 or re.search(r"\d", p)}
                found[url.path.rstrip("/")] = self.webhook_path
            case Kind.OAUTH:
                grant = values.oauth_grant(value)
                found = {
                    grant.refresh_token: self.placeholder,
                    grant.client_secret: self.client_secret,
                    self.secret.access_token: self.access_token,
                }
            case Kind.POSTGRES:
                found = {values.postgres_login(value).password: self.placeholder}
            case _:
                found = {value: self.placeholder}
        return {real: fake for real, fake in found.items() if real}

    def shown(self) -> str:
        """The variable's value in the job: in the form in which the real one was given."""
        value = self.secret.value
        match self.secret.kind:
            case Kind.AWS:
                return f"{self.aws_key_id}:{self.placeholder}"
            case Kind.URL:
                return f"https://{values.authority(values.webhook_url(value))}{self.webhook_path}"
            case Kind.OAUTH if (grant := values.oauth_grant(value)).document:
                document = {k: v for k, v in grant.document.items() if k in _PUBLIC_OAUTH_FIELDS}
                hidden = {"client_secret": self.client_secret} if grant.client_secret else {}
                return json.dumps(document | hidden | {"refresh_token": self.placeholder})
            case Kind.POSTGRES if url := values.postgres_login(value).url:
                options = [o for o in parse_qsl(url.query) if not _LOGIN_OPTIONS.fullmatch(o[0])]
                netloc = f"{url.username}:{self.placeholder}@{values.authority(url)}"
                query = urlencode(options).replace("+", "%20")
                return url._replace(netloc=netloc, query=query, fragment="").geturl()
        return self.placeholder


def grant_of(secret: Secret, revision: str, seed: bytes) -> Grant:
    """A key's placeholder has its prefix and its length, since some clients check those."""
    if secret.kind not in (Kind.PLAIN, Kind.HMAC):
        return Grant(secret, revision, seed, _filled(MARKER, seed, _USUAL_LENGTH))
    start = known_prefix(secret.value) + MARKER
    length = max(len(start) + _MIN_TAG_LENGTH, min(secret.length, _MAX_LENGTH))
    return Grant(secret, revision, seed, _filled(start, seed, length))


def environment(grants: Iterable[Grant]) -> dict[str, str]:
    """The job's variables. The first AWS key also gets the two that every AWS client reads."""
    variables: dict[str, str] = {}
    usual: dict[str, str] = {}
    for grant in grants:
        variables[grant.secret.name] = grant.shown()
        if grant.secret.kind == Kind.AWS and not usual:
            usual["AWS_ACCESS_KEY_ID"] = grant.aws_key_id
            usual["AWS_SECRET_ACCESS_KEY"] = grant.placeholder
    return variables | usual


def _filled(start: str, seed: bytes, length: int) -> str:
    letters = b32encode(seed).decode().rstrip("=").lower()
    return (start + letters * (length // len(letters) + 1))[:length]
