"""Notices a secret that a job uses where the gateway cannot swap it, to warn in the run."""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import cycle
from operator import xor

from midwatch.gateway.credentials.scrubber import spellings
from midwatch.gateway.credentials.vault import Warnings
from midwatch.gateway.messages import Request
from midwatch.model.llm import prompts
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Kind
from midwatch.model.secrets.values import Secret
from midwatch.model.units import KiB

_WATCHED_BYTES = 16 * KiB  # A login comes at the start of a connection, or in a small body.
_MAX_PIECES = 32
# With these schemes the client sends a hash of the password.
_HASHED = re.compile(rb"(Digest|NTLM|SharedKey)\b", re.IGNORECASE)
_PLACES = {
    Kind.JWT: "a JWT or its token, in the Authorization header",
    Kind.MAIL: "SMTP and IMAP logins",
    Kind.POSTGRES: "PostgreSQL logins",
}


def misplaced(secret: Secret) -> str:
    if place := _PLACES.get(secret.kind):
        return (
            f"The job sent {secret.name} where it is not swapped (it is in: {place}); if it "
            "belongs there, set it again with --kind plain."
        )
    return (
        f"The job sent {secret.name} where it is not swapped (it is in: "
        f"{', '.join(secret.places)}, and never in a prompt); if it belongs there, set it again "
        "with --in."
    )


def unswapped(request: Request, bound: Collection[Grant]) -> list[str]:
    """Warnings for a request to these secrets' host that selects none of them."""
    plain = [grant for grant in bound if grant.secret.kind == Kind.PLAIN]
    if scheme := _HASHED.match(request.header(b"authorization") or b""):
        return [
            f"{grant.secret.name} cannot be swapped in HTTP {scheme[1].decode()} authentication, "
            f"which the job uses at {request.destination.host}; use Basic or a token."
            for grant in plain
        ]
    body = request.body.whole or b""
    if not body or len(body) > _WATCHED_BYTES:
        return []
    sent = [grant for grant in plain if any(marker in body for marker in grant.markers)]
    return [misplaced(grant.secret) for grant in sent if not prompts.has_prompt_field(body)]


def in_websocket(secret: Secret) -> str:
    return (
        f"The job sent {secret.name} in a WebSocket message, where it is not swapped; send it in "
        "a header or the query of the handshake."
    )


class PlaceholderWatch:
    """Reads the start of what a job sends on a connection that is relayed unchanged."""

    def __init__(
        self,
        grants: Iterable[Grant],
        warnings: Warnings,
        describe: Callable[[Secret], str],
        decode: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._forms = {
            form: grant.secret
            for grant in grants
            for marker in grant.markers
            for form in spellings(marker.decode(), "")
        }
        self._warnings, self._describe, self._decode = warnings, describe, decode
        self._sent, self._pieces = b"", 0

    async def __call__(self, data: bytes) -> None:
        if self._forms and self._pieces < _MAX_PIECES and len(self._sent) < _WATCHED_BYTES:
            self._pieces += 1
            self._sent += data[: _WATCHED_BYTES - len(self._sent)]
            text = self._decode(self._sent)
            found = (secret for form, secret in self._forms.items() if form in text)
            await self._warnings.add(*map(self._describe, found))


def unmasked(frames: bytes) -> bytes:
    """The payloads of a client's WebSocket frames, of which the last may be incomplete."""
    payloads, at = [], 0
    while at + 2 <= len(frames):
        length = frames[at + 1] & 0x7F
        mask_at = at + {126: 4, 127: 10}.get(length, 2)
        if length >= 126:
            length = int.from_bytes(frames[at + 2 : mask_at])
        start, at = mask_at + 4, mask_at + 4 + length
        payloads.append(bytes(map(xor, frames[start:at], cycle(frames[mask_at:start]))))
    return b"".join(payloads)
