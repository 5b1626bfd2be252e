"""Chooses the password for a job's PostgreSQL connection, and performs the login."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from midwatch.gateway.credentials import postgres
from midwatch.gateway.credentials.refusals import check_usable, login_interrupted
from midwatch.gateway.credentials.vault import SecretCache
from midwatch.gateway.dialer import Streams
from midwatch.gateway.messages import Destination, Refusal
from midwatch.model.secrets.placeholders import Grant
from midwatch.model.secrets.types import Kind
from midwatch.model.secrets.values import PostgresLogin, postgres_login

_LOGIN_TIMEOUT = 60  # Seconds for the whole login, the same as PostgreSQL's default.


def database_grants(cache: SecretCache, destination: Destination) -> list[Grant]:
    """The passwords bound here. A binding without a port covers only PostgreSQL's default port."""
    return [
        grant
        for grant in cache.bound_to(destination).grants.values()
        if grant.secret.kind == Kind.POSTGRES and grant.secret.logs_in_on(destination.port)
    ]


@dataclass
class DatabaseLogin:
    cache: SecretCache
    destination: Destination
    internal: bool  # The operator mapped this host, so the network path to it is trusted.
    revoked: Collection[str]
    used: set[str]
    job_tls: Callable[[], ssl.SSLContext]
    upstream_tls: ssl.SSLContext

    async def run(self, job: Streams, connect: Callable[[], Awaitable[Streams]]) -> Streams:
        try:
            async with asyncio.timeout(_LOGIN_TIMEOUT):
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
            # psql disconnects to prompt its user when it is asked for a password that it lacks.
            refusal = login_interrupted(error)
        except Refusal as error:
            scrubber = self.cache.bound_to(self.destination).scrubber
            text = error.message.encode(errors="replace")
            text = scrubber.clean(text) if scrubber else text
            refusal = Refusal(error.status, error.reason, text.decode(errors="replace"))
        if not job[1].is_closing():
            postgres.refuse(job, refusal.message)
        raise refusal

    async def _choose(self, job: Streams, startup: bytes) -> PostgresLogin:
        """A password that is not a placeholder is the job's own, and is passed on unchanged."""
        text, user = await postgres.ask_password(job), postgres.user_of(startup)
        await self.cache.reload()
        grant = next((g for g in self.cache.grants.values() if g.placeholder == text), None)
        if grant is None:
            return PostgresLogin(text, user, None)
        name = grant.secret.name
        self.used.add(name)
        bound = grant in database_grants(self.cache, self.destination)
        withdrawn = name in self.revoked or self.cache.withdrawn(name)
        check_usable(grant, self.destination, bound=bound, withdrawn=withdrawn)
        login = postgres_login(grant.secret.value)
        if login.user not in (None, user):
            message = f"{name} is the password of {login.user}; log in as that user."
            raise Refusal(403, "secret_unfit", message)
        return login._replace(user=user)

    async def _open(
        self, job: Streams, server: Streams, startup: bytes, login: PostgresLogin | None
    ) -> None:
        """A query cancellation has no login, and PostgreSQL accepts it without TLS."""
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
