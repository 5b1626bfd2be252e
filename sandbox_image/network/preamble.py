"""The preamble that the relay sends the gateway before the job's bytes: host, port and token."""

import re
from typing import NamedTuple

VERSION = 1
PREFIX_SIZE = 3  # The version, then the length of what follows.

_FIELDS = re.compile(rb"([!-~]{1,255}) ([1-9][0-9]{0,4}) ([!-~]*)")


class Preamble(NamedTuple):
    host: str
    port: int
    token: str

    def encode(self) -> bytes:
        fields = f"{self.host} {self.port} {self.token}".encode()
        return bytes([VERSION]) + len(fields).to_bytes(2, "big") + fields


def length_after(prefix: bytes) -> int:
    if len(prefix) != PREFIX_SIZE or prefix[0] != VERSION:
        raise ValueError("unsupported preamble version")
    return int.from_bytes(prefix[1:], "big")


def decode(fields: bytes) -> Preamble:
    match = _FIELDS.fullmatch(fields)
    if not match or int(match[2]) >= 2**16:
        raise ValueError("malformed preamble")
    return Preamble(match[1].decode(), int(match[2]), match[3].decode())
