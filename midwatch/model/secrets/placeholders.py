"""What a job holds in place of each secret."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl, quote, unquote, urlencode

from midwatch.model.secrets import shapes, values
from midwatch.model.secrets.key_patterns import MARKER, known_prefix
from midwatch.model.secrets.shapes import MAX_LENGTH, MIN_TAG_LENGTH, USUAL_LENGTH, filled
from midwatch.model.secrets.types import Kind
from midwatch.model.secrets.values import Secret

# Webhook path segments that are not secret. They are kept, so `allow` rules can match them.
_KEPT_PATH = re.compile(r"(?:/(?:api|services|(?:web)?hooks?|workflows|triggers|v\d)(?=/[^/]))*")
# The job's client connects to the gateway, so it does not get the server's login options.
_LOGIN_OPTIONS = re.compile(r"ssl.*|channel_binding|require_auth|password")
_PUBLIC_OAUTH_FIELDS = {"type", "client_id", "token_uri", "token_url", "scope", "scopes", "account"}
_PUBLIC_ACCOUNT_FIELDS = re.compile(
    r"type|project_id|client_(?:email|id)|\w+_ur[il]|universe_domain"
)


@dataclass(frozen=True)
class Grant:
    """A secret as one tenant's jobs see it."""

    secret: Secret
    revision: str  # Changes whenever someone sets the secret.
    seed: bytes  # A keyed hash of the name, so the placeholder tells nothing of the value.
    placeholder: str
    unshaped: str  # The placeholder as one word. A job may hold it from an earlier release.

    @property
    def client_secret(self) -> str:
        return shapes.numbered(0, self.seed)

    @property
    def access_token(self) -> str:
        return shapes.numbered(1, self.seed)

    @property
    def aws_key_id(self) -> str:
        return filled("AKIA" + MARKER, self.seed, 20).upper()

    @property
    def webhook_path(self) -> str:
        kept = _KEPT_PATH.match(values.webhook_url(self.secret.value).path)
        return f"{kept[0] if kept else ''}/{self.placeholder}"

    @cached_property
    def masked_url(self) -> shapes.MaskedUrl | None:
        maskable = self.secret.kind in (Kind.PLAIN, Kind.MAIL)
        return shapes.masked_url(self.secret.value, self.seed) if maskable else None

    @cached_property
    def swaps(self) -> dict[str, str]:
        """Each form in which a job may send a plain secret, with what the server gets for it."""
        url = self.masked_url
        whole = url.text if url else self.placeholder
        forms = (whole, quote(whole), quote(whole, safe=""), self.unshaped)
        return dict.fromkeys(forms, self.secret.value) | (url.hidden if url else {})

    @cached_property
    def markers(self) -> tuple[bytes, ...]:
        """The placeholder strings whose presence in a request selects this secret."""
        more = {
            Kind.AWS: [self.aws_key_id],
            Kind.OAUTH: [self.client_secret, self.access_token],
            Kind.JWT: [self.access_token],
        }
        return tuple(text.encode() for text in (*self.swaps, *more.get(self.secret.kind, ())))

    def replacements(self) -> dict[str, str]:
        """Each real string that must not reach the job, with what the job sees instead."""
        value = self.secret.value
        match self.secret.kind:
            case Kind.AWS:
                key = values.aws_key(value)
                found = {
                    key.id: self.aws_key_id,
                    key.secret: self.placeholder,
                    key.session_token: shapes.numbered(0, self.seed),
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
            case Kind.MAIL:
                found = {values.mail_login(value).password: self.placeholder}
            case Kind.JWT:
                found = {}  # The key is never sent, so no reply can hold it.
            case _ if masked := self.masked_url:
                found = {real: fake for fake, real in masked.hidden.items()}
                found[value] = masked.text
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
            case Kind.JWT if account := values.signing_key(value).account:
                public = {k: v for k, v in account.items() if _PUBLIC_ACCOUNT_FIELDS.fullmatch(k)}
                dummy = {"private_key_id": self.placeholder, "private_key": self.secret.dummy_key}
                return json.dumps(public | dummy)
            case Kind.JWT:
                return self.secret.dummy_key
        return self.masked_url.text if self.masked_url else self.placeholder


def grant_of(secret: Secret, revision: str, seed: bytes) -> Grant:
    """A key's placeholder has its prefix, length and separators, since some clients check those."""
    if secret.kind not in (Kind.PLAIN, Kind.HMAC):
        word = filled(MARKER, seed, USUAL_LENGTH)
        return Grant(secret, revision, seed, word, word)
    start = known_prefix(secret.value) + MARKER
    word = filled(start, seed, max(len(start) + MIN_TAG_LENGTH, min(secret.length, MAX_LENGTH)))
    shaped = shapes.shaped_token(secret.value, seed) if secret.kind == Kind.PLAIN else None
    return Grant(secret, revision, seed, shaped or word, word)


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
