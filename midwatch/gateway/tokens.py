"""The JWT that is an attempt's lease on the network."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

import jwt

from midwatch.gateway.messages import Refusal
from midwatch.model.runs.run import Attempt

_ISSUER, _AUDIENCE, _ALGORITHM = "midwatch", "midwatch-gateway", "HS256"
_HEADER = {"kid": "midwatch-1"}
# The header segment of every token that we issue, which distinguishes it from other JWTs.
MARKER = jwt.encode({}, bytes(32), _ALGORITHM, _HEADER).partition(".")[0]


@dataclass(frozen=True)
class Token:
    id: str
    jwt: str = field(repr=False)
    expires_at: datetime


class Lease:
    """The tokens of one attempt in one sandbox. It is live until the newest of them expires."""

    def __init__(self, key: bytes, attempt: Attempt, sandbox_id: str) -> None:
        self._key = key
        self._holder = {
            "tenant": attempt.tenant_id,
            "run": attempt.run_id,
            "attempt": attempt.number,
            "sandbox": sandbox_id,
        }
        self._expiry_of = lru_cache(maxsize=16)(self._verify)
        self._until = 0

    @property
    def live(self) -> bool:
        return time.time() < self._until

    def mint(self, granted: Sequence[str], ttl: int) -> Token:
        now, token_id = int(time.time()), secrets.token_hex(8)
        claims = {"iss": _ISSUER, "aud": _AUDIENCE, "jti": token_id, "iat": now, "exp": now + ttl}
        content = claims | self._holder | {"secrets": list(granted)}
        text = jwt.encode(content, self._key, _ALGORITHM, _HEADER)
        return Token(token_id, text, datetime.fromtimestamp(now + ttl, UTC))

    def present(self, text: str) -> None:
        """Verify that a token belongs to this attempt, and extend the lease to its expiry.

        An expired token is accepted: a sandbox that resumes from a pause has not yet read the new
        one.
        """
        self._until = max(self._until, self._expiry_of(text))

    def is_token(self, text: str) -> bool:
        """Whether this is a live token of this attempt. Any other Midwatch token is refused."""
        if not text.startswith(MARKER):
            return False
        if self._expiry_of(text) <= time.time():
            raise expired()
        return True

    def _verify(self, text: str) -> int:
        try:
            claims = jwt.decode(
                text,
                self._key,
                [_ALGORITHM],
                options={"verify_exp": False, "verify_iat": False, "require": ["exp"]},
                audience=_AUDIENCE,
                issuer=_ISSUER,
            )
        except jwt.InvalidTokenError:
            claims = {}
        if any(claims.get(name) != value for name, value in self._holder.items()):
            raise Refusal(
                403, "token", "This is not this sandbox's token; read $MIDWATCH_TOKEN_FILE."
            )
        return int(claims["exp"])


def expired() -> Refusal:
    return Refusal(403, "token", "The token has expired; read $MIDWATCH_TOKEN_FILE again.")
