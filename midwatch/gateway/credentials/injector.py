"""Puts real credentials into one request, and scrubs them from its reply."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from midwatch.gateway.credentials import hints, jwt_signing, oauth, signing
from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.refusals import (
    check_usable,
    not_for_shared_key,
    secret_changed,
    unencrypted,
)
from midwatch.gateway.credentials.replies import scrub_body, scrub_head
from midwatch.gateway.credentials.scrubber import Scrubber
from midwatch.gateway.credentials.swap import KEY_HEADERS, OutgoingRequest
from midwatch.gateway.credentials.vault import BoundSecrets, SecretCache, Vault, Warnings
from midwatch.gateway.messages import Destination, Request, Response, Send
from midwatch.model.llm import prompts
from midwatch.model.llm.providers import provider_at
from midwatch.model.secrets.key_patterns import MARKER
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Kind, Place
from midwatch.model.secrets.values import Secret
from midwatch.model.units import MiB

_MAX_SWAPPED_BODY = 8 * MiB
_SIGNING = (Kind.AWS, Kind.HMAC)
# With these a job could point a shared key at another of the operator's accounts, or another route.
_ROUTING_HEADERS = (b"openai-organization", b"openai-project", b"x-http-method-override")


@dataclass(frozen=True)
class InjectorState:
    cache: SecretCache
    vault: Vault
    warnings: Warnings
    background: Background
    internal: Callable[[Destination], bool]
    refreshing: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(slots=True)
class CredentialInjector:
    state: InjectorState
    send: Send
    revoked: Collection[str]
    is_token: Callable[[str], bool]

    async def needs_shared_key(self, request: Request) -> bool:
        await self.state.cache.reload()
        bound = self.state.cache.bound_to(request.destination)
        return any(
            grant.secret.shared for grant in self._wanted(OutgoingRequest.of(request), bound, b"")
        )

    async def forward(
        self, sent: Request, *, to_model: bool = False, shared: bool = False
    ) -> Response:
        """`shared` says that the meter has cleared this request for a shared key."""
        cache, destination = self.state.cache, sent.destination
        await cache.reload()
        bound = cache.bound_to(destination)
        body = b""
        if cache.reads_bodies and sent.body.length != 0:
            body = await self._body(sent, bound, to_model)
            await cache.reload()  # The upload may have been slow.
            bound = cache.bound_to(destination)
        outgoing = OutgoingRequest.of(sent)
        wanted = self._wanted(outgoing, bound, body)
        for grant in wanted:
            if grant.secret.shared and not (shared or grant.secret.any_route):
                raise not_for_shared_key(sent)
        if bound.scrubber and sent.header(b"upgrade"):
            outgoing.drop_headers(b"sec-websocket-extensions")  # Compressed frames hide a value.
        if bound.grants and not (wanted or to_model):
            await self.state.warnings.add(*hints.unswapped(sent, bound.grants.values()))
        response = await self._send(outgoing, wanted, bound, body)
        # Look up the scrubber again: an OAuth refresh may just have added a token to it.
        scrubber = cache.bound_to(destination).scrubber
        if outgoing.echoes:
            scrubber = (scrubber or Scrubber({})).plus(outgoing.echoes)
        if not scrubber:
            return response
        signed = [grant.secret.kind for grant in wanted] == [Kind.AWS]
        from_store = signed and (signing.is_s3(destination) or self.state.internal(destination))
        return await _scrubbed(response, scrubber, from_store)

    async def _body(self, request: Request, bound: BoundSecrets, to_model: bool) -> bytes:
        """The body, if it must be searched for placeholders. Prompts are not searched."""
        secrets = [grant.secret for grant in bound.grants.values()]
        if any(secret.kind == Kind.HMAC for secret in secrets):
            await request.body.spool()
        if to_model or provider_at(request.destination.host):
            return b""
        if any(secret.in_bodies for secret in secrets):
            return await request.body.read(_MAX_SWAPPED_BODY) or b""
        whole = request.body.whole or b""
        return b"" if MARKER.encode() in whole and prompts.has_prompt_field(whole) else whole

    def _wanted(self, outgoing: OutgoingRequest, bound: BoundSecrets, body: bytes) -> list[Grant]:
        """The secrets whose placeholders are in the request. Raises if one is not allowed."""
        head = outgoing.head()
        if head.find(b"eyJ") >= 0 and outgoing.swap_token(
            head, self.is_token, [*bound.grants.values()]
        ):
            head = outgoing.head()
        wanted = []
        for grant in self.state.cache.grants.values():
            for mark in grant.markers:
                if head.find(mark) >= 0 or (body and grant.secret.in_bodies and mark in body):
                    self._check_grant(outgoing.request, grant, bound)
                    wanted.append(grant)
                    break
        return wanted

    def _check_grant(self, request: Request, grant: Grant, bound: BoundSecrets) -> None:
        name, destination = grant.secret.name, request.destination
        request.secrets_used.add(name)
        check_usable(
            grant, destination, bound=name in bound.grants, withdrawn=self._withdrawn(name)
        )
        if not self._safe(grant, destination):
            raise unencrypted(grant, destination)

    def _withdrawn(self, name: str) -> bool:
        return name in self.revoked or self.state.cache.withdrawn(name)

    def _safe(self, grant: Grant, destination: Destination) -> bool:
        """A signature reveals no key, so it may cross the operator's network without TLS."""
        return destination.scheme == "https" or (
            grant.secret.kind in _SIGNING and self.state.internal(destination)
        )

    async def _send(
        self, outgoing: OutgoingRequest, wanted: list[Grant], bound: BoundSecrets, body: bytes
    ) -> Response:
        state, began = self.state, time.monotonic()
        signed_jwt = state.cache.jwt_keys and jwt_signing.find(
            outgoing.request, state.cache.jwt_keys
        )
        if signed_jwt:
            self._check_grant(outgoing.request, signed_jwt.grant, bound)
            await jwt_signing.sign(outgoing, signed_jwt, state.vault.now())
        refreshing = None
        for grant in wanted:
            if grant.secret.kind == Kind.OAUTH and oauth.is_refresh(outgoing, body, grant):
                refreshing = grant.secret.name
            else:
                body = await self._swap(outgoing, grant, body)
        if signed_jwt or bound.signers or any(grant.secret.kind == Kind.AWS for grant in wanted):
            await self._sign(outgoing, wanted, bound)
            # Signing waits for the body, which a job could delay until its secret is revoked.
            await state.cache.reload()
            if not state.cache.unchanged(outgoing.request.secrets_used, began):
                raise secret_changed()
        if signed_jwt:
            return await jwt_signing.exchange(outgoing.request, signed_jwt, state.cache, self.send)
        if refreshing is None:
            return await self.send(outgoing.request)
        # A rotated token must be stored even if the job disconnects, as the old one is then
        # invalid. Only one refresh per attempt polls the database lock; the others wait here.
        await state.refreshing.acquire()
        work = oauth.refresh(outgoing, body, refreshing, state.cache, state.vault, self.send)
        task = state.background.start(work)
        task.add_done_callback(lambda _: state.refreshing.release())
        return await asyncio.shield(task)

    async def _swap(self, outgoing: OutgoingRequest, grant: Grant, body: bytes) -> bytes:
        """Put the secret where its kind belongs, and return the body."""
        swapped = True
        match grant.secret.kind:
            case Kind.PLAIN:
                before, swapped = body, False
                for fake, real in grant.swaps.items():
                    body = _swap_body(outgoing, grant.secret, fake, real, body)
                    swapped |= _swap_head(outgoing, grant.secret, fake, real) or body != before
            case Kind.URL:
                outgoing.swap_webhook(grant)
            case Kind.OAUTH:
                oauth.swap_access_token(outgoing, grant)
            case Kind.JWT:
                swapped = jwt_signing.swap_token(outgoing, grant, self.state.cache)
            case Kind.MAIL | Kind.POSTGRES:
                swapped = False
        if not swapped:
            await self.state.warnings.add(hints.misplaced(grant.secret))
        return body

    async def _sign(
        self, outgoing: OutgoingRequest, wanted: list[Grant], bound: BoundSecrets
    ) -> None:
        """Sign last, because a signature covers the swapped values."""
        if bound.signers:
            await self._sign_body(outgoing, wanted, bound)
        for grant in wanted:
            if grant.secret.kind == Kind.AWS:
                await signing.sign_aws(outgoing, grant)

    async def _sign_body(
        self, outgoing: OutgoingRequest, wanted: list[Grant], bound: BoundSecrets
    ) -> None:
        """Per header, sign with the secret that the job used or named, or else the first."""
        request, taken, unused = outgoing.request, set(), []
        await request.body.spool()
        for grant in bound.signers:
            fake, real = await signing.signatures(request.body, grant)
            if signing.resign(outgoing, grant, fake, real):
                self._check_grant(request, grant, bound)
                taken.add(grant.secret.signature.header.lower())
            else:
                unused.append((grant, real))
        for grant, real in sorted(unused, key=lambda pair: pair[0] not in wanted):
            name, header = grant.secret.name, grant.secret.signature.header.lower()
            if (
                header not in taken
                and not self._withdrawn(name)
                and self._safe(grant, request.destination)
            ):
                signing.add_signature(outgoing, grant, real)
                request.secrets_used.add(name)
                taken.add(header)


async def _scrubbed(response: Response, scrubber: Scrubber, from_store: bool) -> Response:
    try:
        scrub_head(response, scrubber)
        # An S3 object has a checksum that scrubbing would break, and S3 never receives the key.
        if from_store and response.status < 300 and response.header(b"etag"):
            return response
        return await scrub_body(response, scrubber)
    except BaseException:
        await response.aclose()
        raise


def _swap_body(
    outgoing: OutgoingRequest, secret: Secret, fake: str, real: str, body: bytes
) -> bytes:
    if not (body and secret.in_bodies) or (secret.shared and not secret.any_route):
        return body
    return outgoing.swap_body(body, fake, real)


def _swap_head(outgoing: OutgoingRequest, secret: Secret, fake: str, real: str) -> bool:
    if secret.shared and not secret.any_route:
        outgoing.drop_headers(*_ROUTING_HEADERS)
        return outgoing.swap_headers(fake, real, KEY_HEADERS)
    in_header = Place.HEADER in secret.places and outgoing.swap_headers(fake, real)
    return outgoing.swap_target(fake, real, secret.places) or in_header
