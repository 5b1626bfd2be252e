"""Logs in to PostgreSQL on behalf of a job, which sends only the placeholder."""

import asyncio
import hashlib
import ssl
import struct
from collections.abc import Callable

from scramp import ScramClient, ScramException

from midwatch.gateway.credentials.refusals import login_failed, login_unverified
from midwatch.gateway.dialer import Streams
from midwatch.model.units import KiB

_CANCEL_REQUEST, _SSL_REQUEST, _GSS_REQUEST = (
    struct.pack("!HH", 1234, n) for n in (5678, 5679, 5680)
)
_OK, _CLEARTEXT, _MD5, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 3, 5, 10, 11, 12
_MAX_MESSAGE_SIZE = 16 * KiB
_LOGGED_IN = b"R" + struct.pack("!II", 8, _OK)


async def read_startup(job: Streams, tls: Callable[[], ssl.SSLContext]) -> bytes:
    """The job's startup packet, after any SSL or GSS negotiation."""
    reader, writer = job
    for _ in range(3):
        packet = await _payload(reader)
        if packet not in (_SSL_REQUEST, _GSS_REQUEST):
            return packet
        writer.write(b"S" if packet == _SSL_REQUEST else b"N")
        if packet == _SSL_REQUEST:
            await writer.start_tls(tls())
    raise login_failed("The client does not speak PostgreSQL's protocol; use one that does.")


def is_cancel(startup: bytes) -> bool:
    return startup.startswith(_CANCEL_REQUEST)


def user_of(startup: bytes) -> str:
    """The last `user` parameter, which is the one that the server uses."""
    fields = startup[4:].split(b"\0")
    return (
        dict(zip(fields[::2], fields[1::2], strict=False))
        .get(b"user", b"")
        .decode(errors="replace")
    )


async def ask_password(job: Streams) -> str:
    job[1].write(_message(b"R", struct.pack("!I", _CLEARTEXT)))
    _, payload = await _receive(job[0])
    return payload.removesuffix(b"\0").decode(errors="replace")


async def secure(server: Streams, host: str, tls: ssl.SSLContext) -> bool:
    """Start verified TLS, if the server offers it."""
    reader, writer = server
    writer.write(_message(b"", _SSL_REQUEST))
    # Extra bytes sent with the answer would later be treated as encrypted (CVE-2021-23222).
    answer = await reader.read(2)
    if answer not in (b"S", b"N"):
        raise login_failed(f"{host} does not answer as PostgreSQL does; check the host and port.")
    if answer == b"S":
        try:
            await writer.start_tls(tls, server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            raise login_unverified(host, error) from None
    return answer == b"S"


def send_startup(server: Streams, startup: bytes) -> None:
    server[1].write(_message(b"", startup))


async def log_in(server: Streams, user: str, password: str, *, encrypted: bool) -> bytes:
    """Authenticate with the server, and return the messages to send to the job."""
    reader, writer = server
    reply = b""
    while True:
        kind, payload = await _receive(reader)
        if kind == b"v":  # Which minor version of the protocol the server speaks.
            reply += _message(kind, payload)
            continue
        method, data = _authentication(kind, payload)
        if method == _OK:
            return reply + _LOGGED_IN
        if method == _SASL and b"SCRAM-SHA-256" in data.split(b"\0"):
            await _scram(server, password)
        elif method in (_CLEARTEXT, _MD5) and encrypted:
            answer = password if method == _CLEARTEXT else _md5(user, password, data)
            writer.write(_message(b"p", answer.encode() + b"\0"))
        else:
            raise login_failed(
                "The server asks for a login that is not safe here; let it use scram-sha-256."
            )


def refuse(job: Streams, message: str) -> None:
    fields = f"SFATAL\0VFATAL\0C28000\0MMidwatch: {message}\0\0"
    job[1].write(_message(b"E", fields.encode(errors="replace")))


async def _scram(server: Streams, password: str) -> None:
    reader, writer = server
    try:
        scram = ScramClient(["SCRAM-SHA-256"], "postgres", password)  # The server ignores the name.
        first = scram.get_client_first().encode()
        writer.write(_message(b"p", b"SCRAM-SHA-256\0" + struct.pack("!I", len(first)) + first))
        scram.set_server_first(await _expect(reader, _SASL_CONTINUE))
        writer.write(_message(b"p", (await asyncio.to_thread(scram.get_client_final)).encode()))
        scram.set_server_final(await _expect(reader, _SASL_FINAL))
    except ScramException:  # Its text may quote the password.
        raise login_failed("The SCRAM login failed; check the secret and the server.") from None


async def _expect(reader: asyncio.StreamReader, wanted: int) -> str:
    method, data = _authentication(*await _receive(reader))
    if method != wanted:
        raise login_failed("The server did not prove that it knows the password; check the host.")
    return data.decode(errors="replace")


def _authentication(kind: bytes, payload: bytes) -> tuple[int, bytes]:
    if kind == b"R":
        return int.from_bytes(payload[:4]), payload[4:]
    reason = next((part[1:] for part in payload.split(b"\0") if part[:1] == b"M"), b"no reason")
    raise login_failed(
        f"The server refused the login ({reason.decode(errors='replace')}); check the secret."
    )


def _md5(user: str, password: str, salt: bytes) -> str:
    stored = hashlib.md5((password + user).encode()).hexdigest()
    return "md5" + hashlib.md5(stored.encode() + salt).hexdigest()


def _message(kind: bytes, payload: bytes) -> bytes:
    return kind + struct.pack("!I", len(payload) + 4) + payload


async def _receive(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    return await reader.readexactly(1), await _payload(reader)


async def _payload(reader: asyncio.StreamReader) -> bytes:
    length = int.from_bytes(await reader.readexactly(4)) - 4
    if not 0 <= length <= _MAX_MESSAGE_SIZE:
        raise login_failed("This is not PostgreSQL's protocol; check the host and port.")
    return await reader.readexactly(length)
