"""The entry point for each request that has passed the rules and the leak check."""

import ssl
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from decimal import Decimal
from functools import partial

from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.database_login import DatabaseLogin, database_grants
from midwatch.gateway.credentials.hints import PlaceholderWatch, in_websocket, unmasked
from midwatch.gateway.credentials.injector import CredentialInjector, InjectorState
from midwatch.gateway.credentials.mail.login import MailLogin, PasswordMask, mail_service
from midwatch.gateway.credentials.meter import Meter, MeterConfig
from midwatch.gateway.credentials.redaction import Redactor
from midwatch.gateway.credentials.refusals import shared_key_misuse, use_http
from midwatch.gateway.credentials.replies import FrameScrubber
from midwatch.gateway.credentials.vault import SecretCache, Spending, Vault, Warnings
from midwatch.gateway.dialer import Streams
from midwatch.gateway.live_policy import refusal_for
from midwatch.gateway.messages import Destination, Request, Response, Send
from midwatch.model.errors import MidwatchError
from midwatch.model.llm import unmetered
from midwatch.model.llm.providers import (
    Dialect,
    charges_for_models,
    endpoint_of,
    socket_endpoint_of,
)
from midwatch.model.network.policy import Policy
from midwatch.model.secrets.fit import misfit, on_raw_tcp

_CLOSE_TIMEOUT = 20  # Seconds to finish reading replies that the job did not wait for.


class Credentials:
    """One attempt's secrets and its spending."""

    def __init__(
        self,
        vault: Vault,
        spending: Spending,
        config: MeterConfig,
        internal: Callable[[Destination], bool],
    ) -> None:
        """Blocks. `internal` is true for hosts that the operator mapped for this tenant."""
        self._cache = SecretCache(vault)
        self._state = InjectorState(self._cache, vault, Warnings(vault), Background(), internal)
        self.background = self._state.background
        self.meter = Meter(vault, spending, config, self._state.warnings, self.background)
        self.redact = Redactor(self._cache)
        self.environment = self._cache.environment
        self.names = tuple(self._cache.grants)

    async def exchange(
        self,
        request: Request,
        send: Send,
        *,
        revoked: Collection[str],
        budget: Decimal | None,
        is_token: Callable[[str], bool],
    ) -> Response:
        """Swap, sign, send, scrub and meter. Raises Refusal."""
        injector = CredentialInjector(self._state, send, revoked, is_token)
        host = request.destination.host
        try:
            if request.method == "GET" and request.header(b"upgrade"):
                return await self._handshake(request, injector)
            free = unmetered.is_free(host, request.method, request.sent_path)
            endpoint = endpoint_of(host, request.method, request.path)
            if endpoint and (free or endpoint.dialect not in (Dialect.FREE, Dialect.LOOKUP)):
                shared = await injector.needs_shared_key(request)
                forward = partial(injector.forward, to_model=True, shared=shared)
                metered = self.meter.exchange(
                    request, endpoint, forward, shared=shared, budget=budget
                )
                if (response := await metered) is not None:
                    return response
            if not free:
                await self._pass_unmetered(request.method, request, injector)
            return await injector.forward(request)
        except MidwatchError as error:
            raise refusal_for(error) from None

    async def pass_raw(self, destination: Destination) -> None:
        """Refuse or report a raw connection to a provider, which nothing can meter."""
        if charges_for_models(destination.host):
            try:
                await self.meter.pass_unmetered(str(destination))
            except MidwatchError as error:
                raise refusal_for(error) from None

    async def relay_tcp(
        self,
        destination: Destination,
        job: Streams,
        connect: Callable[[], Awaitable[Streams]],
        *,
        revoked: Collection[str],
        used: set[str],
        job_tls: Callable[[], ssl.SSLContext],
        upstream_tls: ssl.SSLContext,
    ) -> tuple[Streams, Streams] | None:
        """Log in and return both streams. If no password applies, read nothing and return None."""
        internal = self._state.internal(destination)
        login = DatabaseLogin(
            self._cache, destination, internal, revoked, used, job_tls, upstream_tls
        )
        try:
            await self._cache.reload()
            if not database_grants(self._cache, destination):
                return None
            return job, await login.run(job, connect)
        except MidwatchError as error:
            raise refusal_for(error) from None

    def starts_with_tls(self, destination: Destination) -> bool:
        """Whether the gateway must terminate TLS on this raw connection, to log in for the job."""
        service = mail_service(self._cache, destination)
        return service is not None and service.implicit_tls

    async def relay_mail(
        self,
        destination: Destination,
        job: Streams,
        connect: Callable[[], Awaitable[Streams]],
        *,
        authorize: Callable[[], Awaitable[None]],
        used: set[str],
        job_tls: Callable[[], ssl.SSLContext],
        upstream_tls: ssl.SSLContext,
    ) -> tuple[Streams, PasswordMask] | None:
        """Log in and return the server's streams and scrubber, or None if no password applies."""
        if not (service := mail_service(self._cache, destination)):
            return None
        login = MailLogin(self._cache, destination, used, authorize, job_tls, upstream_tls)
        try:
            return await login.run(service, job, connect), PasswordMask(self._cache, destination)
        except MidwatchError as error:
            raise refusal_for(error) from None

    async def watch_tcp(self, destination: Destination, policy: Policy) -> PlaceholderWatch:
        """Warn of secrets on a raw connection. TLS hides them, so the rules are checked too."""
        bound = self._cache.bound_to(destination).grants.values()
        await self._state.warnings.add(*filter(None, (misfit(g.secret, policy) for g in bound)))
        describe = partial(on_raw_tcp, host=destination.host, port=destination.port)
        return PlaceholderWatch(self._cache.grants.values(), self._state.warnings, describe)

    def watch_frames(self) -> PlaceholderWatch:
        """Warns of secrets in the job's WebSocket messages."""
        grants = self._cache.grants.values()
        return PlaceholderWatch(grants, self._state.warnings, in_websocket, unmasked)

    def watch_messages(self) -> PlaceholderWatch:
        """Warns of secrets in WebSocket messages that were already taken out of their frames."""
        return PlaceholderWatch(self._cache.grants.values(), self._state.warnings, in_websocket)

    def frame_filter(self, destination: Destination) -> Callable[[bytes], bytes] | None:
        """The scrubber for the server's WebSocket frames, if needed. It may raise Refusal."""
        scrubber = self._cache.bound_to(destination).scrubber
        return FrameScrubber(scrubber) if scrubber else None

    def scrub(self, destination: Destination, message: bytes) -> bytes:
        scrubber = self._cache.bound_to(destination).scrubber
        return scrubber.clean(message) if scrubber else message

    async def still_valid(self, names: Collection[str], since: float) -> bool:
        """Whether a connection that got these secrets at that `time.monotonic()` may stay open."""
        await self._cache.reload()
        return self._cache.unchanged(names, since)

    async def close(self) -> None:
        """Charge the calls still in flight. Call this before closing upstream connections."""
        await self.background.finish(_CLOSE_TIMEOUT)

    async def _handshake(self, request: Request, injector: CredentialInjector) -> Response:
        host = request.destination.host
        if socket_endpoint_of(host, request.path):
            if await injector.needs_shared_key(request):
                raise use_http("A shared key cannot be used on a WebSocket")
            # The gateway reads these messages, so they must not be compressed.
            kept = [p for p in request.headers if p[0].lower() != b"sec-websocket-extensions"]
            request = replace(request, headers=kept)
        elif charges_for_models(host):
            await self._pass_unmetered("WebSocket", request, injector)
        return await injector.forward(request)

    async def _pass_unmetered(
        self, method: str, request: Request, injector: CredentialInjector
    ) -> None:
        if await injector.needs_shared_key(request):
            raise shared_key_misuse("is for another of the provider's routes")
        route = unmetered.route_name(method, request.destination.host, request.path)
        await self.meter.pass_unmetered(route)
