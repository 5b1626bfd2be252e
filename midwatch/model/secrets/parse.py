"""Turns the input of `secret set` and `secret import` into the secret that is stored."""

import re
from dataclasses import replace
from urllib.parse import SplitResult

from midwatch.model.errors import Invalid
from midwatch.model.llm.providers import PROVIDERS
from midwatch.model.names import check_variable
from midwatch.model.network.hostnames import host_pattern, split_port
from midwatch.model.secrets import rsa_keys, values
from midwatch.model.secrets.envfile import is_webhook
from midwatch.model.secrets.key_patterns import is_placeholder, known_prefix
from midwatch.model.secrets.ordinary import why_not_secret
from midwatch.model.secrets.types import Kind, NewSecret, Place, Skipped
from midwatch.model.secrets.values import Secret, Signature
from midwatch.model.units import KiB, format_size

MAX_VALUE_SIZE = 64 * KiB
MAX_HOSTS = 50

_GITHUB = ("github.com", "api.github.com", "uploads.github.com")
_HOSTS: dict[str, tuple[str, ...]] = {
    **{provider.variable: provider.hosts for provider in PROVIDERS},
    "DISCORD_TOKEN": ("discord.com",),
    "GH_TOKEN": _GITHUB,
    "GITHUB_TOKEN": _GITHUB,
    "GITLAB_TOKEN": ("gitlab.com",),
    "HF_TOKEN": ("huggingface.co", "router.huggingface.co"),
    "NOTION_TOKEN": ("api.notion.com",),
    "RESEND_API_KEY": ("api.resend.com",),
    "SENDGRID_API_KEY": ("api.sendgrid.com",),
    "SLACK_BOT_TOKEN": ("slack.com",),
    "SLACK_TOKEN": ("slack.com",),
    "STRIPE_API_KEY": ("api.stripe.com",),
    "STRIPE_KEY": ("api.stripe.com",),
    "STRIPE_SECRET_KEY": ("api.stripe.com",),
    "TELEGRAM_BOT_TOKEN": ("api.telegram.org",),
}
_PLACES: dict[str, tuple[Place, ...]] = {"TELEGRAM_BOT_TOKEN": (Place.PATH,)}
_MAIL_PASSWORD = re.compile(r"(?:\w+_)?(?:SMTP|IMAP|E?MAIL|EMAIL_HOST)_PASS(?:WORD)?")
_GITHUB_NAME = re.compile(r"GITHUB|(?:^|_)GH_")
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# The job's own environment would break, or be fooled, if a placeholder stood in one of these.
_RESERVED = re.compile(r"PATH|HOME|TZ|MIDWATCH_.*")
_HEADER = re.compile(r"(?!(?:host|content-length|transfer-encoding)$)[\w-]{1,64}", re.I | re.A)


def define(name: str, given: NewSecret, before: Secret | None = None) -> Secret:
    """Check what was given, and fill in the rest. The result may be bound to no host yet."""
    if _RESERVED.fullmatch(check_variable(name)):
        raise Invalid(f"Midwatch sets {name} in every job; give the secret another name.")
    value = _checked(given["value"])
    kind = given.get("kind") or (before.kind if before else _likely_kind(name, value, given))
    if before is None or before.kind != kind:
        places = _PLACES.get(name, (Place.HEADER, Place.QUERY))
        before = Secret(name, kind, value, _default_hosts(name, kind, value), places, len(value))
    secret = replace(
        before,
        value=value,
        hosts=_hosts(kind, value, given.get("hosts") or [], before.hosts),
        places=tuple(dict.fromkeys(given.get("places") or before.places)),
        length=before.length if known_prefix(before.value) == known_prefix(value) else len(value),
        signature=_signature(kind, given, before.signature),
        shared=given.get("shared", False),
        any_route=given.get("any_route", False) or (before.any_route and not given.get("hosts")),
        access_token="",
        issuer=_given_or(given.get("issuer"), before.issuer),
        subject=_given_or(given.get("subject"), before.subject),
    )
    if (secret.issuer or secret.subject) and kind != Kind.JWT:
        raise Invalid("--issuer and --subject limit what a key signs; add --kind jwt.")
    if given.get("issuer") and values.signing_key(value).account:
        raise Invalid("A service account's issuer is its client_email; leave out --issuer.")
    if given.get("places") and kind != Kind.PLAIN:
        raise Invalid(f"A secret of kind {kind} has its own place in a request; leave out --in.")
    if secret.shared and kind != Kind.PLAIN:
        raise Invalid(f"A secret of kind {kind} cannot be shared; set it for each tenant.")
    if secret.any_route and not secret.shared:
        raise Invalid("Only a shared key is limited to certain routes; leave out --any-route.")
    return secret


def select_secrets(
    variables: dict[str, str], only: list[str]
) -> tuple[dict[str, NewSecret], list[Skipped]]:
    """Which variables of a `.env` become secrets, and why the others do not."""
    if absent := [name for name in only if name not in variables]:
        raise Invalid(f"The file does not set {absent[0][:128]!r}; check the name after --only.")
    wanted = {name: value for name, value in variables.items() if not only or name in only}
    chosen: dict[str, NewSecret] = {}
    skipped: list[Skipped] = []
    if set(wanted) & set(_AWS_VARIABLES) and all(map(variables.get, _AWS_VARIABLES[:2])):
        parts = filter(None, map(variables.get, _AWS_VARIABLES))
        chosen[_AWS_VARIABLES[0]] = {"value": ":".join(parts), "kind": Kind.AWS}
        wanted = {name: value for name, value in wanted.items() if name not in _AWS_VARIABLES}
    for name, value in wanted.items():
        if not value.strip():
            skipped.append({"name": name, "reason": "it is empty"})
        elif not only and (reason := why_not_secret(name, value) or _error(name, value)):
            skipped.append({"name": name[:128], "reason": reason})
        else:
            chosen[name] = {"value": value}
    return chosen, skipped


def _error(name: str, value: str) -> str | None:
    """Why this cannot be a secret. A line such as `PATH=...` must not fail the whole import."""
    try:
        define(name, {"value": value})
    except Invalid as error:
        return str(error).removesuffix(".")
    return None


def _checked(value: str) -> str:
    if not value.strip():
        raise Invalid("The value is empty; give it on standard input.")
    if "\0" in value or value != value.encode(errors="replace").decode():
        raise Invalid("The value is not text; store it in base64.")
    if len(value.encode()) > MAX_VALUE_SIZE:
        raise Invalid(f"The value is over {format_size(MAX_VALUE_SIZE)}; give only the key itself.")
    if is_placeholder(value.encode()):
        raise Invalid("The value is one of Midwatch's placeholders; give the real key.")
    return value


def _given_or(given: str | None, before: str) -> str:
    return before if given is None else given


def _likely_kind(name: str, value: str, given: NewSecret) -> Kind:
    if name == "PGPASSWORD" or values.POSTGRES_URL.match(value):
        return Kind.POSTGRES
    if is_webhook(name, value):
        return Kind.URL
    if given.get("places") or given.get("shared"):  # Only a plain secret has these.
        return Kind.PLAIN
    if values.MAIL_URL.match(value) or _MAIL_PASSWORD.fullmatch(name):
        return Kind.MAIL
    return Kind.JWT if _is_signing_key(value) else Kind.PLAIN


def _is_signing_key(value: str) -> bool:
    """A damaged service-account file counts, so that it is refused and not stored as plain."""
    if "{" in value:
        return '"service_account"' in value and '"private_key"' in value
    try:
        rsa_keys.load(values.signing_key(value).pem, checked=True)
    except Invalid:
        return False
    return True


def _default_hosts(name: str, kind: Kind, value: str) -> tuple[str, ...]:
    if kind == Kind.AWS:
        return ("*.amazonaws.com",)
    if kind == Kind.JWT and _GITHUB_NAME.search(name) and not values.signing_key(value).account:
        return _GITHUB
    return _HOSTS.get(name, ())


def _hosts(kind: Kind, value: str, given: list[str], otherwise: tuple[str, ...]) -> tuple[str, ...]:
    """The hosts that a secret goes to. This also proves that the value suits its kind."""
    if len(given) > MAX_HOSTS:
        raise Invalid(f"A secret has at most {MAX_HOSTS} hosts; use a pattern like *.example.com.")
    hosts = tuple(map(_binding, given)) or otherwise
    if kind == Kind.AWS:
        values.aws_key(value)
    elif kind == Kind.URL:
        hosts = (values.authority(values.webhook_url(value)),)
    elif kind == Kind.POSTGRES and (url := values.postgres_login(value).url):
        hosts = (values.authority(url, values.POSTGRES_PORT),)
    elif kind == Kind.OAUTH and (url := values.oauth_grant(value).token_url):
        hosts = _with_token_host(hosts, url)
    elif kind == Kind.MAIL and (url := values.mail_login(value).url):
        hosts = (values.authority(url), *map(_binding, given))
    elif kind == Kind.JWT:
        key = values.signing_key(value)
        rsa_keys.load(key.pem)
        hosts = _with_token_host(hosts, key.token_url) if key.token_url else hosts
    return tuple(dict.fromkeys(hosts))


def _with_token_host(hosts: tuple[str, ...], url: SplitResult) -> tuple[str, ...]:
    google = url.hostname in ("oauth2.googleapis.com", "accounts.google.com")
    return (*(hosts or (("*.googleapis.com",) if google else ())), values.authority(url))


def _binding(text: str) -> str:
    bare = re.sub(r"^(?:https?|tcp)://", "", text.strip(), flags=re.IGNORECASE).removesuffix("/")
    name, port = split_port(bare)
    pattern = host_pattern(name)
    if pattern == "*":
        raise Invalid("A job could send a secret that is bound to * anywhere; name its hosts.")
    return (f"[{pattern}]" if ":" in pattern else pattern) + (f":{port}" if port else "")


def _signature(kind: Kind, given: NewSecret, before: Signature) -> Signature:
    header, hash_, prefix = given.get("header"), given.get("hash"), given.get("prefix")
    if kind != Kind.HMAC and (header or hash_ or prefix):
        raise Invalid("--header, --hash and --prefix describe a signature; add --kind hmac.")
    if header and not _HEADER.fullmatch(header):
        raise Invalid(f"{header[:80]!r} cannot carry a signature; name a header like X-Signature.")
    if prefix and not re.fullmatch(r"[ -~]{1,64}", prefix):
        raise Invalid("The prefix is not valid in a header; write it like sha256=.")
    return Signature(
        header or before.header, hash_ or before.hash, before.prefix if prefix is None else prefix
    )
