"""Which JWTs the gateway signs for a job."""

import re
from collections.abc import Mapping
from datetime import datetime

from midwatch.model.network.hostnames import DEFAULT_PORTS, Destination
from midwatch.model.secrets.values import GOOGLE_TOKEN_URL, Secret, signing_key

_MAX_LIFETIME, _CLOCK_SKEW = 3600, 60  # Seconds.
# Any other claim may ask for a credential, as `target_audience` asks Google for an ID token.
_CLAIMS = frozenset({"iss", "sub", "aud", "scope", "iat", "nbf", "exp", "jti"})
_AUDIENCE = re.compile(r"https://([a-z0-9.-]+)(?::([0-9]{1,5}))?(?:/[!-~]*)?")


def objection(secret: Secret, claims: Mapping[str, object], now: datetime) -> str | None:
    """Why these claims are not signed, and the remedy. It quotes nothing that the job wrote."""
    account = signing_key(secret.value).account
    issuer = account["client_email"] if account else secret.issuer
    expiry = claims.get("exp")
    if not claims.keys() <= _CLAIMS:
        return f"it has a claim other than {', '.join(sorted(_CLAIMS))}; leave that out"
    if "iss" not in claims or (issuer and str(claims["iss"]) != issuer):
        return f"its issuer is not {issuer or 'given'}; correct `iss`"
    if claims.get("sub") not in (None, claims["iss"], secret.subject or None):
        return "it acts for another user; to allow that, set the secret again with --subject USER"
    if "aud" in claims and not _is_bound(secret, claims["aud"], google=bool(account)):
        return "its audience is not an https:// URL on one of the secret's hosts; correct `aud`"
    latest = now.timestamp() + _MAX_LIFETIME + _CLOCK_SKEW
    if not (isinstance(expiry, int | float) and expiry <= latest):
        return "it does not expire within an hour; correct `exp`"
    return None


def _is_bound(secret: Secret, audience: object, *, google: bool) -> bool:
    if google and audience == GOOGLE_TOKEN_URL:
        return True  # google-auth names this audience whatever the file's token_uri is.
    if not (isinstance(audience, str) and (url := _AUDIENCE.fullmatch(audience))):
        return False
    return secret.bound_to(Destination("https", url[1], int(url[2] or DEFAULT_PORTS["https"])))
