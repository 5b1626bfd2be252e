"""Chooses the password for a job's mail connection, and performs the login."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from midwatch.gateway.credentials.mail import lines
from midwatch.gateway.credentials.mail.imap import Imap
from midwatch.gateway.credentials.mail.lines import Login, Peer
from midwatch.gateway.credentials.mail.smtp import Smtp
from midwatch.gateway.credentials.refusals import check_usable, login_interrupted
from midwatch.gateway.credentials.scrubber import Scrubber, spellings
from midwatch.gateway.credentials.vault import SecretCache
from midwatch.gateway.dialer import Streams
from midwatch.gateway.messages import Destination, Refusal
from midwatch.model.secrets.fit import on_raw_tcp
from midwatch.model.secrets.values import MailService, mail_login

_SERVER_TIMEOUT = 60  # Seconds for the greeting, and again for the login.
_MAX_COMMANDS = 20  # Before the login.


class Dialogue(Protocol):
    """One protocol's part in a login."""

    async def open(self, server: Peer, tls: ssl.SSLContext) -> None:
        """Reach verified TLS with the server, and then greet the job."""

    async def answer(self, line: bytes) -> Login | bool:
        """Return the credentials of a login command, or else whether the gateway answered it."""

    async def log_in(self, server: Peer, login: Login) -> None:
        """Log in to the server, and tell the job if that succeeds."""

    async def refuse(self, message: bytes) -> None:
        """Tell the job why the connection ends."""


def mail_service(cache: SecretCache, destination: Destination) -> MailService | None:
    """The destination's mail protocol, if a mail password is bound to it."""
    secrets = (grant.secret for grant in cache.bound_to(destination).grants.values())
    return next(filter(None, (secret.mail_service(destination.port) for secret in secrets)), None)


@dataclass
class MailLogin:
    cache: SecretCache
    destination: Destination
    used: set[str]
    authorize: Callable[[], Awaitable[None]]  # Checks the run's state against `used`.
    job_tls: Callable[[], ssl.SSLContext]
    upstream_tls: ssl.SSLContext

    async def run(
        self, service: MailService, streams: Streams, connect: Callable[[], Awaitable[Streams]]
    ) -> Streams:
        """Return the server's streams, from which point the connection can be relayed."""
        job, host = Peer(streams), self.destination.host
        dialogue: Dialogue = (Smtp if service.protocol == "smtp" else Imap)(job, self.job_tls, host)
        try:
            async with asyncio.timeout(_SERVER_TIMEOUT):
                server = Peer(await connect())
                if service.implicit_tls:
                    await server.secure(self.upstream_tls, host)
                await dialogue.open(server, self.upstream_tls)
            await self._serve(dialogue, job, server)
            return server.reader, server.writer
        except (OSError, EOFError) as error:
            refusal = login_interrupted(error)
        except Refusal as error:
            refusal = error
        with contextlib.suppress(OSError, EOFError, Refusal):
            await dialogue.refuse(f"Midwatch: {refusal.message}".encode("ascii", "replace"))
        raise refusal

    async def _serve(self, dialogue: Dialogue, job: Peer, server: Peer) -> None:
        for _ in range(_MAX_COMMANDS):
            answer = await dialogue.answer(line := await job.line())
            if answer is True:
                continue
            login = answer and await self._choose(answer)
            await self.authorize()
            if login:
                async with asyncio.timeout(_SERVER_TIMEOUT):
                    await dialogue.log_in(server, login)
            else:
                server.send(line)  # The job goes on without a password, so it gets none.
            return
        raise lines.malformed_login()

    async def _choose(self, given: Login) -> Login:
        """A password that is not a placeholder is the job's own, and is passed on unchanged."""
        if re.search(rb"[\0\r\n]", b"".join(given)):
            raise lines.malformed_login()
        await self.cache.reload()
        grant = next((g for g in self.cache.grants.values() if given.password in g.markers), None)
        if grant is None:
            return given
        secret, (_, host, port) = grant.secret, self.destination
        self.used.add(secret.name)
        bound, withdrawn = secret.bound_to(self.destination), self.cache.withdrawn(secret.name)
        check_usable(grant, self.destination, bound=bound, withdrawn=withdrawn)
        if not secret.mail_service(port):
            raise Refusal(403, "secret_unfit", on_raw_tcp(secret, host, port))
        real = mail_login(secret.value)
        if real.user is None:
            return given._replace(password=real.password.encode())
        user = given.user.decode(errors="replace")
        if grant.swaps.get(user, user) != real.user or given.acts_for not in (b"", given.user):
            message = f"{secret.name} is only for the user in its URL; log in as that user."
            raise Refusal(403, "secret_unfit", message)
        return Login(real.user.encode(), real.password.encode())


class PasswordMask:
    """Overwrites passwords in what a mail server sends. IMAP counts bytes, so lengths stay."""

    def __init__(self, cache: SecretCache, destination: Destination) -> None:
        grants = cache.bound_to(destination).grants.values()
        reals = (real for grant in grants for real in grant.replacements())
        forms = (form for real in reals for form in spellings(real, ""))
        self._scrubber = Scrubber({form: b"x" * len(form) for form in forms})
        self._held = b""

    def __call__(self, data: bytes) -> bytes:
        ready, self._held = self._scrubber.split(self._held + data)
        return ready
