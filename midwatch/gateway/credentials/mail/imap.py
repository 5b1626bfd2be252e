"""IMAP up to the login (RFC 9051)."""

import re
import ssl
from collections.abc import Callable

from midwatch.gateway.credentials.mail import lines
from midwatch.gateway.credentials.mail.lines import Login, Peer

_TAG = b"midwatch"
_ABOUT_LOGIN = re.compile(rb"AUTH=.*|LOGINDISABLED|STARTTLS|SASL-IR", re.IGNORECASE)
_STRING = re.compile(
    rb' *(?:"(?P<quoted>(?:[^"\\]|\\.)*)"|\{(?P<size>\d{1,4})(?P<eager>\+?)\}$|(?P<atom>[^ "]+))'
)


class Imap:
    def __init__(self, job: Peer, job_tls: Callable[[], ssl.SSLContext], host: str) -> None:
        self._job, self._job_tls, self._host = job, job_tls, host
        self._capabilities: list[bytes] = []
        self._tag: bytes | None = None  # Of the job's latest command.

    async def open(self, server: Peer, tls: ssl.SSLContext) -> None:
        if not (await server.line()).upper().startswith(b"* OK"):
            raise lines.not_mail()
        if not server.encrypted:
            server.send(_TAG + b" STARTTLS")
            if (await server.last_plaintext(rb"^%b (\w+).*\n" % _TAG))[1].upper() != b"OK":
                raise lines.no_tls(self._host)
            await server.secure(tls, self._host)
        server.send(_TAG + b" CAPABILITY")
        self._capabilities = (await _reply(server))[1]
        self._job.send(b"* OK %b ready" % self._host.encode())

    async def answer(self, line: bytes) -> Login | bool:
        job, (tag, verb, rest) = self._job, [*line.split(b" ", 2), b"", b""][:3]
        self._tag = tag
        match verb.upper():
            case b"CAPABILITY":
                kept = [name for name in self._capabilities if not _ABOUT_LOGIN.fullmatch(name)]
                own = [b"AUTH=PLAIN", b"SASL-IR", *([] if job.encrypted else [b"STARTTLS"])]
                job.send(b" ".join([b"* CAPABILITY", *kept, *own]), tag + b" OK Done")
            case b"ID":
                job.send(b"* ID NIL", tag + b" OK Done")
            case b"NOOP":
                job.send(tag + b" OK Done")
            case b"STARTTLS" if not job.encrypted:
                job.send(tag + b" OK Ready to start TLS")
                await job.writer.start_tls(self._job_tls())
            case b"AUTHENTICATE":
                return await job.read_sasl(rest.split(), b"+ ") or False
            case b"LOGIN":
                user, rest = await self._string(rest)
                return Login(user, (await self._string(rest))[0])
            case _:
                return False
        return True

    async def log_in(self, server: Peer, login: Login) -> None:
        if b"AUTH=PLAIN" in map(bytes.upper, self._capabilities):
            command, answers = b"AUTHENTICATE PLAIN", [login.as_plain()]
        else:  # A literal needs no escaping, whatever it holds.
            command = b"LOGIN {%d}" % len(login.user)
            answers = [b"%b {%d}" % (login.user, len(login.password)), login.password]
        server.send(b"%b %b" % (_TAG, command))
        for answer in answers:
            if (status := (await _reply(server))[0]) != b"+":
                raise lines.rejected(status)
            server.send(answer)
        if (status := (await _reply(server))[0]) != b"OK":
            raise lines.rejected(status)
        self._job.send(b"%b OK Logged in" % (self._tag or b"*"))

    async def refuse(self, message: bytes) -> None:
        self._job.send(b"%b NO %b" % (self._tag, message) if self._tag else b"* BYE " + message)

    async def _string(self, text: bytes) -> tuple[bytes, bytes]:
        """The next argument of the job's command, and what follows it."""
        if not (found := _STRING.match(text)):
            raise lines.malformed_login()
        if not found["size"]:
            return found["atom"] or re.sub(rb"\\(.)", rb"\1", found["quoted"]), text[found.end() :]
        if not found["eager"]:
            self._job.send(b"+ Ready")
        return await self._job.reader.readexactly(int(found["size"])), await self._job.line()


async def _reply(server: Peer) -> tuple[bytes, list[bytes]]:
    """The status of the gateway's command, or `+`, and the capabilities that came with it."""
    capabilities: list[bytes] = []
    for _ in range(lines.MAX_REPLY_LINES):
        line = await server.line()
        if listed := re.match(rb"(?i)\* CAPABILITY (.*)", line):
            capabilities = listed[1].split()
        if status := re.match(rb"(?i)\+|%b (OK|NO|BAD)\b" % _TAG, line):
            return (status[1] or b"+").upper(), capabilities
    raise lines.not_mail()
