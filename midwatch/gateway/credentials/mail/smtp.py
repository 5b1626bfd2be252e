"""SMTP up to the login (RFC 5321, 3207 and 4954)."""

import asyncio
import re
import ssl
from base64 import b64encode
from collections.abc import Callable

from midwatch.gateway.credentials.mail import lines
from midwatch.gateway.credentials.mail.lines import Login, Peer
from midwatch.gateway.credentials.refusals import login_failed

_EHLO = b"EHLO [127.0.0.1]"
_RETRY_SECONDS = 5


class Smtp:
    def __init__(self, job: Peer, job_tls: Callable[[], ssl.SSLContext], host: str) -> None:
        self._job, self._job_tls, self._host = job, job_tls, host
        self._extensions: list[bytes] = []
        self._greeted = False

    async def open(self, server: Peer, tls: ssl.SSLContext) -> None:
        await _expect(server, b"220")
        if not server.encrypted:
            server.send(_EHLO)
            await _expect(server, b"250")
            server.send(b"STARTTLS")
            if (await server.last_plaintext(rb"^(\d{3})(?: .*)?\r?\n"))[1] != b"220":
                raise lines.no_tls(self._host)
            await server.secure(tls, self._host)
        server.send(_EHLO)
        self._extensions = (await _expect(server, b"250"))[1:]
        self._job.send(b"220 %b ESMTP" % self._host.encode())
        self._greeted = True

    async def answer(self, line: bytes) -> Login | bool:
        job, (verb, *arguments) = self._job, line.split() or [b""]
        match verb.upper():
            case b"EHLO":
                kept = [e for e in self._extensions if not re.match(rb"(?i)AUTH|STARTTLS", e)]
                offers = [self._host.encode(), *kept, *([] if job.encrypted else [b"STARTTLS"])]
                job.send(*(b"250-" + offer for offer in offers), b"250 AUTH PLAIN LOGIN")
            case b"HELO" | b"NOOP" | b"RSET":
                job.send(b"250 OK")
            case b"STARTTLS" if not job.encrypted:
                job.send(b"220 Ready to start TLS")
                await job.writer.start_tls(self._job_tls())
            case b"AUTH":
                return await job.read_sasl(arguments, b"334 ") or False
            case _:
                return False
        return True

    async def log_in(self, server: Peer, login: Login) -> None:
        offered = [e.upper().split() for e in self._extensions if e.upper().startswith(b"AUTH")]
        if any(b"PLAIN" in mechanisms for mechanisms in offered):
            command, answers = b"AUTH PLAIN", [login.as_plain()]
        else:
            command, answers = b"AUTH LOGIN", [b64encode(login.user), b64encode(login.password)]
        server.send(command)
        for answer in answers:
            if (code := (await _reply(server))[0]) != b"334":
                raise lines.rejected(code)
            server.send(answer)
        if (code := (await _reply(server))[0]) != b"235":
            raise lines.rejected(code)
        self._job.send(b"235 2.7.0 Authentication successful")

    async def refuse(self, message: bytes) -> None:
        if not self._greeted:
            self._job.send(b"554 " + message)
            return
        self._job.send(b"535 5.7.8 " + message)
        # smtplib tries the second mechanism too, and reports only what happened to that one.
        async with asyncio.timeout(_RETRY_SECONDS):
            await self._job.line()
        self._job.send(b"535 5.7.8 " + message)


async def _expect(server: Peer, wanted: bytes) -> list[bytes]:
    code, texts = await _reply(server)
    if code != wanted:
        raise login_failed(f"The server refused the connection ({code.decode()}); try again.")
    return texts


async def _reply(server: Peer) -> tuple[bytes, list[bytes]]:
    texts = []
    for _ in range(lines.MAX_REPLY_LINES):
        if not (line := re.fullmatch(rb"(\d{3})(?:([ -])(.*))?", await server.line())):
            break
        texts.append(line[3] or b"")
        if line[2] != b"-":
            return line[1], texts
    raise lines.not_mail()
