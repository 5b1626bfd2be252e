"""Opening a connection to an allowed destination, at an address that was checked."""

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path

import certifi

from midwatch.gateway.messages import PIECE_SIZE, Destination, Refusal
from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import Endpoint, is_public
from midwatch.model.text.escape import decode_file

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_ADDRESS_TIMEOUT = 10
_DIAL_TIMEOUT = 30


class Reader(asyncio.StreamReader):
    """Counts the bytes that arrive, to detect data that a server sends unrequested."""

    arrived = 0

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        self.arrived += len(data)
        super().feed_data(data)


def verifying_context(ca_file: Path | None) -> ssl.SSLContext:
    """Trusts what the host trusts, and the operator's own authorities."""
    context = ssl.create_default_context()
    if not context.cert_store_stats()["x509_ca"]:
        context.load_verify_locations(certifi.where())
    # Newer Pythons are strict by default, which rejects many corporate CAs.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if ca_file:
        try:
            pem = decode_file(ca_file.read_bytes(), str(ca_file))
            context.load_verify_locations(cadata=pem.encode("ascii", "ignore").decode())
        except (OSError, ValueError):
            raise Invalid(
                f"{ca_file} holds no certificates; point MIDWATCH_EGRESS_CA_FILE at a PEM file."
            ) from None
    return context


class Dialer:
    def __init__(
        self, mapped: Mapping[Endpoint, Endpoint], tls: ssl.SSLContext, threads: Executor
    ) -> None:
        self.tls = tls
        self._mapped = mapped
        self._threads = threads

    async def dial(self, destination: Destination) -> tuple[Reader, asyncio.StreamWriter]:
        try:
            async with asyncio.timeout(_DIAL_TIMEOUT):
                *others, last = await self._addresses(destination)
                for address in others:
                    try:
                        return await asyncio.wait_for(
                            self._open(destination, address), _ADDRESS_TIMEOUT
                        )
                    except OSError:
                        continue
                return await self._open(destination, last)
        except ssl.SSLCertVerificationError as error:
            raise Refusal(
                502,
                "upstream_certificate",
                f"The certificate of {destination.host} is not trusted ({error.verify_message}); "
                "the operator can add its authority to MIDWATCH_EGRESS_CA_FILE.",
            ) from None
        except OSError as error:
            raise unreachable(destination, error) from None

    async def _addresses(self, destination: Destination) -> list[Endpoint]:
        _, host, port = destination
        mapped = self._mapped.get((host, port))
        # With the final dot, the host's own search domains are not tried.
        name, port = mapped or (f"{host}.", port)
        found = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, name, port, 0, socket.SOCK_STREAM
        )
        addresses = (str(entry[4][0]) for entry in found)
        if usable := [(address, port) for address in addresses if mapped or is_public(address)]:
            return usable
        raise Refusal(
            403,
            "private_address",
            f"{host} has no public address; the operator can open an internal service with "
            "MIDWATCH_EGRESS_HOSTS.",
        )

    async def _open(
        self, destination: Destination, address: Endpoint
    ) -> tuple[Reader, asyncio.StreamWriter]:
        loop, reader = asyncio.get_running_loop(), Reader(PIECE_SIZE)
        secure = destination.scheme == "https"
        transport, protocol = await loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(reader),
            *address,
            ssl=self.tls if secure else None,
            server_hostname=destination.host if secure else None,
        )
        return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


def write(writer: asyncio.StreamWriter, data: bytes) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    writer.write(data)


def unreachable(destination: Destination, error: Exception) -> Refusal:
    """Says what failed, but not at which address: that may be an internal one."""
    if isinstance(error, TimeoutError):
        cause = "it timed out"
    elif isinstance(error, socket.gaierror):
        cause = "the name does not resolve"
    elif isinstance(error, ssl.SSLError):
        cause = f"TLS failed with {error.reason}"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno).lower()
    else:
        cause = str(error) or "it closed the connection"
    return Refusal(
        504 if isinstance(error, TimeoutError) else 502,
        "upstream",
        f"{destination} gave no usable response ({cause}); check the address, or try again.",
    )
