"""What the gateway calls for each request that its rules and the leak check have let through."""

import ssl
from collections.abc import Awaitable, Callable, Collection
from decimal import Decimal
from functools import partial

from midwatch.gateway.credentials.background import Background
from midwatch.gateway.credentials.database_login import DatabaseLogin, database_grants
from midwatch.gateway.credentials.injector import CredentialInjector, InjectorState
from midwatch.gateway.credentials.meter import Meter, Terms
from midwatch.gateway.credentials.postgres import Streams
from midwatch.gateway.credentials.replies import FrameScrubber
from midwatch.gateway.credentials.vault import Holdings, Vault, Warnings
from midwatch.gateway.live_policy import unrecorded
from midwatch.gateway.messages import Destination, Request, Response, Send
from midwatch.model.errors import MidwatchError
from midwatch.model.llm.providers import endpoint_of

_PATIENCE_AT_THE_END = 20  # Seconds, for replies that the job did not wait for.


class Credentials:
    """One attempt's secrets and its spending."""

    def __init__(self, vault: Vault, terms: Terms, internal: Callable[[Destination], bool]) -> None:
        """Blocks. `internal` tells the hosts that the operator mapped for this tenant."""
        self._holdings = Holdings(vault)
        self._context = InjectorState(
            self._holdings, vault, Warnings(vault), Background(), internal
        )
        self._meter = Meter(vault, terms, self._context.warnings, self._context.background)
        self.environment = self._holdings.environment
        self.names = tuple(self._holdings.grants)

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
        passage = CredentialInjector(self._context, send, revoked, is_token)
        try:
            if endpoint := endpoint_of(request.destination.host, request.method, request.path):
                shared = await passage.needs_shared_key(request)
                forward = partial(passage.forward, to_model=True, shared=shared)
                metered = self._meter.exchange(
                    request, endpoint, forward, shared=shared, budget=budget
                )
                if (response := await metered) is not None:
                    return response
            return await passage.forward(request)
        except MidwatchError as error:
            raise unrecorded(error) from None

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
        """Both ends, once logged in. None, with nothing read, if no password is bound there."""
        internal = self._context.internal(destination)
        login = DatabaseLogin(
            self._holdings, destination, internal, revoked, used, job_tls, upstream_tls
        )
        try:
            await self._holdings.freshen()
            if not database_grants(self._holdings, destination):
                return None
            return job, await login.run(job, connect)
        except MidwatchError as error:
            raise unrecorded(error) from None

    def frame_filter(self, destination: Destination) -> Callable[[bytes], bytes] | None:
        """What the server's side of a WebSocket must pass through. It raises Refusal."""
        scrubber = self._holdings.bound_to(destination).scrubber
        return FrameScrubber(scrubber) if scrubber else None

    async def still_valid(self, names: Collection[str], since: float) -> bool:
        """Whether a connection that got these secrets at that `time.monotonic()` may stay open."""
        await self._holdings.freshen()
        return self._holdings.unchanged(names, since)

    async def close(self) -> None:
        """Charge what is still under way. Call it while `send` still works."""
        await self._context.background.finish(_PATIENCE_AT_THE_END)
