"""What SMTP and IMAP share: lines, STARTTLS, and the SASL mechanisms PLAIN and LOGIN."""

import re
import ssl
from base64 import b64decode, b64encode
from typing import NamedTuple

from midwatch.gateway.credentials.refusals import login_failed, login_unverified
from midwatch.gateway.dialer import Streams, write
from midwatch.gateway.messages import Refusal
from midwatch.model.units import KiB, MiB

MAX_SIZE = 16 * KiB  # Of a line, a literal or a reply.
MAX_REPLY_LINES = 100


class Login(NamedTuple):
    user: bytes
    password: bytes
    acts_for: bytes = b""  # SASL's authorization identity.

    def as_plain(self) -> bytes:
        return b64encode(b"\0".join((self.acts_for, self.user, self.password)))


class Peer:
    """The job's or the server's end of a connection."""

    def __init__(self, streams: Streams) -> None:
        self.reader, self.writer = streams

    @property
    def encrypted(self) -> bool:
        return self.writer.get_extra_info("ssl_object") is not None

    def send(self, *lines: bytes) -> None:
        write(self.writer, b"".join(line + b"\r\n" for line in lines))

    async def line(self) -> bytes:
        try:
            line = await self.reader.readline()
        except ValueError:
            raise not_mail() from None
        if len(line) > MAX_SIZE:
            raise not_mail()
        if not line.endswith(b"\n"):
            raise EOFError
        return line.removesuffix(b"\n").removesuffix(b"\r")

    async def last_plaintext(self, pattern: bytes) -> re.Match[bytes]:
        """Wait for the answer to STARTTLS, and discard what came with it.

        Anything left in the buffer would later pass for encrypted (CVE-2011-0411).
        """
        data = b""
        while not (answer := re.search(pattern, data, re.MULTILINE | re.IGNORECASE)):
            more = await self.reader.read(4 * MiB)
            if not more or len(data := data + more) > MAX_SIZE:
                raise not_mail()
        return answer

    async def secure(self, tls: ssl.SSLContext, host: str) -> None:
        try:
            await self.writer.start_tls(tls, server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            raise login_unverified(host, error) from None

    async def read_sasl(self, arguments: list[bytes], prompt: bytes) -> Login | None:
        """The job's login, after its AUTH command. None if the mechanism has no password."""
        mechanism, *initial = arguments or [b""]

        async def answer(challenge: bytes) -> bytes:
            if not initial:
                self.send(prompt + b64encode(challenge))
            try:
                return b64decode(initial.pop() if initial else await self.line(), validate=True)
            except ValueError:
                raise malformed_login() from None

        if mechanism.upper() == b"LOGIN":
            return Login(await answer(b"Username:"), await answer(b"Password:"))
        if mechanism.upper() != b"PLAIN":
            return None
        if len(fields := (await answer(b"")).split(b"\0")) != 3:
            raise malformed_login()
        return Login(fields[1], fields[2], fields[0])


def rejected(code: bytes) -> Refusal:
    return login_failed(
        f"The server refused the login ({code.decode()}); check the user and the secret, which "
        "for many providers must be an app password."
    )


def no_tls(host: str) -> Refusal:
    return Refusal(
        502,
        "secret_unencrypted",
        f"{host} does not offer STARTTLS on this port; use 465 for SMTP, or 993 for IMAP.",
    )


def malformed_login() -> Refusal:
    return Refusal(400, "malformed", "The login is malformed; send a user and a password.")


def not_mail() -> Refusal:
    return login_failed("This is not the mail protocol of this port; check the host and port.")
