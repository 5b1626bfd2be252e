"""Decides which password a job's connection to PostgreSQL gets, and sees the login through."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from midwatch.gateway.credentials import postgres
from midwatch.gateway.credentials.postgres import Streams
from midwatch.gateway.credentials.refusals import check_usable
from midwatch.gateway.credentials.vault import Holdings
from midwatch.gateway.messages import Destination, Refusal
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Kind
from midwatch.model.secrets.values import POSTGRES_PORT, PostgresLogin, postgres_login

_PATIENCE = 60  # Seconds for all of a login, as PostgreSQL itself gives.


def database_grants(holdings: Holdings, destination: Destination) -> list[Grant]:
    """A host that is bound without a port may well serve something else on another."""
    return [
        grant
        for grant in holdings.bound_to(destination).grants.values()
        if grant.secret.kind == Kind.POSTGRES
        and (
            destination.port == POSTGRES_PORT
            or any(host.endswith(f":{destination.port}") for host in grant.secret.hosts)
        )
    ]


@dataclass
class DatabaseLogin:
    holdings: Holdings
    destination: Destination
    internal: bool  # The operator mapped this host, and so vouches for the network to it.
    revoked: Collection[str]
    used: set[str]
    job_tls: Callable[[], ssl.SSLContext]
    upstream_tls: ssl.SSLContext

    async def run(self, job: Streams, connect: Callable[[], Awaitable[Streams]]) -> Streams:
        try:
            async with asyncio.timeout(_PATIENCE):
                startup = await postgres.read_startup(job, self.job_tls)
                login = None if postgres.is_cancel(startup) else await self._choose(job, startup)
                server = await connect()
                try:
                    await self._open(job, server, startup, login)
                except BaseException:
                    server[1].transport.abort()
                    raise
                return server
        except (OSError, EOFError) as error:
            # psql hangs up when asked for a password that it has not got, to ask its user.
            cause = "timed out" if isinstance(error, TimeoutError) else "was cut off"
            refusal = Refusal(502, "login_failed", f"The login {cause}; try again.")
        except Refusal as error:
            scrubber = self.holdings.bound_to(self.destination).scrubber
            said = error.message.encode(errors="replace")
            said = scrubber.clean(said) if scrubber else said
            refusal = Refusal(error.status, error.reason, said.decode(errors="replace"))
        if not job[1].is_closing():
            postgres.refuse(job, refusal.message)
        raise refusal

    async def _choose(self, job: Streams, startup: bytes) -> PostgresLogin:
        """A password that is no placeholder is the job's own, and is used as it is."""
        said, user = await postgres.ask_password(job), postgres.user_of(startup)
        await self.holdings.freshen()
        grant = next((g for g in self.holdings.grants.values() if g.placeholder == said), None)
        if grant is None:
            return PostgresLogin(said, user, None)
        name = grant.secret.name
        self.used.add(name)
        bound = grant in database_grants(self.holdings, self.destination)
        withdrawn = name in self.revoked or self.holdings.withdrawn(name)
        check_usable(grant, self.destination, bound=bound, withdrawn=withdrawn)
        login = postgres_login(grant.secret.value)
        if login.user not in (None, user):
            message = f"{name} is the password of {login.user}; log in as that user."
            raise Refusal(403, "secret_unfit", message)
        return login._replace(user=user)

    async def _open(
        self, job: Streams, server: Streams, startup: bytes, login: PostgresLogin | None
    ) -> None:
        """A request to cancel a query has no login, and PostgreSQL takes it in the clear."""
        host, encrypted = self.destination.host, False
        if login and not login.declines_tls:
            encrypted = await postgres.secure(server, host, self.upstream_tls)
            if not (encrypted or self.internal):
                raise Refusal(
                    502,
                    "secret_unencrypted",
                    f"{host} does not offer TLS; switch it on there, or end the secret's URL with "
                    "?sslmode=disable.",
                )
        postgres.send_startup(server, startup)
        if login:
            user, password = login.user or "", login.password
            job[1].write(await postgres.log_in(server, user, password, encrypted=encrypted))
