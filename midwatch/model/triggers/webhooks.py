"""How a webhook request proves that its sender has the secret."""

import hmac
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import datetime

from typing_extensions import TypedDict

from midwatch.model.units import MiB

MAX_BODY = 1 * MiB
REQUESTS_PER_SECOND = 25
FAILURES_PER_SECOND = 5

_PREFIX = "whsec_"  # Standard Webhooks' libraries expect this, and then base64.
_MAX_SKEW_SECONDS = 300
_DELIVERY_HEADERS = ("webhook-id", "x-github-delivery", "idempotency-key")


class Webhook(TypedDict):
    url: str
    secret: str


def new_secret() -> str:
    return _PREFIX + b64encode(secrets.token_bytes(33)).decode()


def is_authentic(secret: str, headers: Mapping[str, str], body: bytes, now: datetime) -> bool:
    """`headers` has lower-case names."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    github = "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
    return (
        (scheme.lower() == "bearer" and _equal(token.strip(), secret))
        or _equal(headers.get("x-hub-signature-256", ""), github)
        or _has_standard_signature(secret, headers, body, now)
    )


def delivery_id(headers: Mapping[str, str]) -> str | None:
    return next(filter(None, map(headers.get, _DELIVERY_HEADERS)), None)


def _has_standard_signature(
    secret: str, headers: Mapping[str, str], body: bytes, now: datetime
) -> bool:
    sent = headers.get("webhook-timestamp", "")
    if not (sent.isdecimal() and len(sent) < 12):
        return False
    signed = f"{headers.get('webhook-id', '')}.{sent}.".encode() + body
    mac = hmac.digest(b64decode(secret.removeprefix(_PREFIX)), signed, "sha256")
    given = headers.get("webhook-signature", "").split()
    is_recent = abs(now.timestamp() - int(sent)) <= _MAX_SKEW_SECONDS
    return is_recent and any(_equal(each, f"v1,{b64encode(mac).decode()}") for each in given)


def _equal(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())
