"""One request's way out with real credentials on it, and its reply's way back without them."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from midwatch.gateway.credentials import oauth, signing
from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.refusals import (
    beyond_shared,
    changed_meanwhile,
    check_usable,
    unencrypted,
)
from midwatch.gateway.credentials.replies import scrub_body, scrub_head
from midwatch.gateway.credentials.scrubber import Scrubber
from midwatch.gateway.credentials.swap import KEY_HEADERS, OutgoingRequest
from midwatch.gateway.credentials.vault import Bound, Holdings, Vault, Warnings
from midwatch.gateway.messages import Destination, Request, Response, Send
from midwatch.model.llm import prompts
from midwatch.model.llm.providers import provider_at
from midwatch.model.secrets.key_patterns import MARK
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Kind, Place
from midwatch.model.units import MiB

_LARGEST_SWAPPED_BODY = 8 * MiB
_SIGNING = (Kind.AWS, Kind.HMAC)
# With these a job could point a shared key at another of the operator's accounts, or another route.
_STEERING = (b"openai-organization", b"openai-project", b"x-http-method-override")


@dataclass(frozen=True)
class InjectorState:
    holdings: Holdings
    vault: Vault
    warnings: Warnings
    background: Background
    internal: Callable[[Destination], bool]
    refreshing: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(slots=True)
class CredentialInjector:
    context: InjectorState
    send: Send
    revoked: Collection[str]
    is_token: Callable[[str], bool]

    async def needs_shared_key(self, request: Request) -> bool:
        await self.context.holdings.freshen()
        bound = self.context.holdings.bound_to(request.destination)
        return any(
            grant.secret.shared for grant in self._wanted(OutgoingRequest.of(request), bound, b"")
        )

    async def forward(
        self, sent: Request, *, to_model: bool = False, shared: bool = False
    ) -> Response:
        """`shared` says that the meter has cleared this request for a shared key."""
        holdings, destination = self.context.holdings, sent.destination
        await holdings.freshen()
        bound = holdings.bound_to(destination)
        body = b""
        if holdings.reads_bodies and sent.body.length != 0:
            body = await self._body(sent, bound, to_model)
            await holdings.freshen()  # A job can take its time over a body.
            bound = holdings.bound_to(destination)
        draft = OutgoingRequest.of(sent)
        wanted = self._wanted(draft, bound, body)
        for grant in wanted:
            if grant.secret.shared and not (shared or grant.secret.any_route):
                raise beyond_shared("is for another of the provider's routes")
        if bound.scrubber and sent.header(b"upgrade"):
            draft.drop_headers(b"sec-websocket-extensions")  # Compressed frames hide a value.
        response = await self._send(draft, wanted, bound, body)
        # The reply may already hold a token that the request itself gave rise to.
        scrubber = holdings.bound_to(destination).scrubber
        if draft.echoes:
            scrubber = (scrubber or Scrubber({})).plus(draft.echoes)
        if not scrubber:
            return response
        signed = [grant.secret.kind for grant in wanted] == [Kind.AWS]
        from_store = signed and (signing.is_s3(destination) or self.context.internal(destination))
        return await _scrubbed(response, scrubber, from_store)

    async def _body(self, request: Request, bound: Bound, to_model: bool) -> bytes:
        """The body, if a placeholder in it could count. In a prompt it is only a word."""
        secrets = [grant.secret for grant in bound.grants.values()]
        if any(secret.kind == Kind.HMAC for secret in secrets):
            await request.body.spool()
        if to_model or provider_at(request.destination.host):
            return b""
        if any(secret.in_bodies for secret in secrets):
            return await request.body.read(_LARGEST_SWAPPED_BODY) or b""
        whole = request.body.whole or b""
        return b"" if MARK.encode() in whole and prompts.may_hold_one(whole) else whole

    def _wanted(self, draft: OutgoingRequest, bound: Bound, body: bytes) -> list[Grant]:
        """The secrets that the request asks for, once each is seen to be allowed there."""
        head = draft.head()
        if head.find(b"eyJ") >= 0 and draft.swap_token(
            head, self.is_token, [*bound.grants.values()]
        ):
            head = draft.head()
        wanted = []
        for grant in self.context.holdings.grants.values():
            for mark in grant.marks:
                if head.find(mark) >= 0 or (body and grant.secret.in_bodies and mark in body):
                    self._admit(draft.request, grant, bound)
                    wanted.append(grant)
                    break
        return wanted

    def _admit(self, request: Request, grant: Grant, bound: Bound) -> None:
        name, destination = grant.secret.name, request.destination
        request.secrets_used.add(name)
        check_usable(
            grant, destination, bound=name in bound.grants, withdrawn=self._withdrawn(name)
        )
        if not self._safe(grant, destination):
            raise unencrypted(grant, destination)

    def _withdrawn(self, name: str) -> bool:
        return name in self.revoked or self.context.holdings.withdrawn(name)

    def _safe(self, grant: Grant, destination: Destination) -> bool:
        """A signature gives no key away: it may cross the operator's own network unencrypted."""
        return destination.scheme == "https" or (
            grant.secret.kind in _SIGNING and self.context.internal(destination)
        )

    async def _send(
        self, draft: OutgoingRequest, wanted: list[Grant], bound: Bound, body: bytes
    ) -> Response:
        context, refreshing, began = self.context, None, time.monotonic()
        signs = bool(bound.signers)
        for grant in wanted:
            secret = grant.secret
            if secret.kind == Kind.PLAIN:
                before, body = body, self._swap_body(draft, grant, body)
                if not (self._swap_head(draft, grant) or body != before):
                    await context.warnings.add(_misplaced(grant))
            elif secret.kind == Kind.AWS:
                signs = True
            elif secret.kind == Kind.URL:
                draft.swap_webhook(grant)
            elif secret.kind == Kind.OAUTH:
                if oauth.is_refresh(draft, body, grant):
                    refreshing = secret.name
                else:
                    oauth.swap_access_token(draft, grant)
        if signs:
            await self._sign(draft, wanted, bound)
            # Signing waits for the body, which a job could hold back until its secret is gone.
            await context.holdings.freshen()
            if not context.holdings.unchanged(draft.request.secrets_used, began):
                raise changed_meanwhile()
        if refreshing is None:
            return await self.send(draft.request)
        # A rotated token must be stored even if the job hangs up, as the old one is dead by then.
        # One of an attempt's refreshes asks the database for its turn, and the others wait here.
        await context.refreshing.acquire()
        work = oauth.refresh(draft, body, refreshing, context.holdings, context.vault, self.send)
        task = context.background.start(work)
        task.add_done_callback(lambda _: context.refreshing.release())
        return await asyncio.shield(task)

    def _swap_body(self, draft: OutgoingRequest, grant: Grant, body: bytes) -> bytes:
        secret = grant.secret
        if not (body and secret.in_bodies) or (secret.shared and not secret.any_route):
            return body
        return draft.swap_body(body, grant.placeholder, secret.value)

    def _swap_head(self, draft: OutgoingRequest, grant: Grant) -> bool:
        secret, fake = grant.secret, grant.placeholder
        if secret.shared and not secret.any_route:
            draft.drop_headers(*_STEERING)
            return draft.swap_headers(fake, secret.value, KEY_HEADERS)
        in_header = Place.HEADER in secret.places and draft.swap_headers(fake, secret.value)
        return draft.swap_target(fake, secret.value, secret.places) or in_header

    async def _sign(self, draft: OutgoingRequest, wanted: list[Grant], bound: Bound) -> None:
        """Last, since a signature covers what the swaps have changed."""
        if bound.signers:
            await self._sign_body(draft, wanted, bound)
        for grant in wanted:
            if grant.secret.kind == Kind.AWS:
                await signing.sign_aws(draft, grant)

    async def _sign_body(self, draft: OutgoingRequest, wanted: list[Grant], bound: Bound) -> None:
        """The secret that the job signed with or named has the header; failing that, the first."""
        request, taken, spare = draft.request, set(), []
        await request.body.spool()
        for grant in bound.signers:
            fake, real = await signing.signatures(request.body, grant)
            if signing.resign(draft, grant, fake, real):
                self._admit(request, grant, bound)
                taken.add(grant.secret.signature.header.lower())
            else:
                spare.append((grant, real))
        for grant, real in sorted(spare, key=lambda pair: pair[0] not in wanted):
            name, header = grant.secret.name, grant.secret.signature.header.lower()
            if (
                header not in taken
                and not self._withdrawn(name)
                and self._safe(grant, request.destination)
            ):
                signing.add_signature(draft, grant, real)
                request.secrets_used.add(name)
                taken.add(header)


async def _scrubbed(response: Response, scrubber: Scrubber, from_store: bool) -> Response:
    try:
        scrub_head(response, scrubber)
        # An object in S3 comes with a checksum, and the key that signed for it never got there.
        if from_store and response.status < 300 and response.header(b"etag"):
            return response
        return await scrub_body(response, scrubber)
    except BaseException:
        await response.aclose()
        raise


def _misplaced(grant: Grant) -> str:
    name = grant.secret.name
    return (
        f"The job sent {name} where it is not swapped (it is in: {', '.join(grant.secret.places)}, "
        f"and never in a prompt); if it belongs there, set it again with --in."
    )
