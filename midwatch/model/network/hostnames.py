"""Host names, and the wildcard patterns that tasks and secrets use."""

import ipaddress
import re
from typing import Literal, NamedTuple

from midwatch.model.errors import Invalid

Scheme = Literal["https", "http", "tcp"]
DEFAULT_PORTS: dict[str, int] = {"https": 443, "http": 80}

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"(?:{_LABEL}\.)*{_LABEL}")
# The C library reads `0x7f.1` and `2130706433` as addresses, so these must not pass for names.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_MAX_NAME_LENGTH = 253


class Destination(NamedTuple):
    """Where a job wants to go. The host is as `normal_host` spells it."""

    scheme: Scheme
    host: str
    port: int

    @property
    def authority(self) -> str:
        """The host, with the port unless that is the scheme's own."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if DEFAULT_PORTS.get(self.scheme) == self.port else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def normal_host(text: str) -> str:
    """The canonical form of a name or an address: lower-case ASCII, with no final dot."""
    host = text.lower().removesuffix(".")
    try:
        if not host.isascii():
            host = host.encode("idna").decode()
        if "%" not in host and (":" in host or _NUMBER.fullmatch(host.rpartition(".")[2])):
            return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
        if len(host) <= _MAX_NAME_LENGTH and _NAME.fullmatch(host):
            return host
    except ValueError:
        pass
    raise Invalid(f"{text[:_MAX_NAME_LENGTH]!r} is not a host name; write it like api.example.com.")


def split_port(authority: str) -> tuple[str, int | None]:
    """Cut `host:port` in two. The host comes back unchecked."""
    match = _AUTHORITY.fullmatch(authority)
    if not match or (match[2] and not 0 < int(match[2]) < 2**16):
        raise Invalid(
            f"{authority[:_MAX_NAME_LENGTH]!r} is not a host with a port from 1 to 65535; "
            "write it like db.example.com:5432."
        )
    return match[1], int(match[2]) if match[2] else None


def host_pattern(text: str) -> str:
    """Check and normalise `api.example.com`, `*.example.com` or `*`."""
    if text == "*":
        return text
    wildcard, name = ("*.", text[2:]) if text.startswith("*.") else ("", text)
    if "*" in name:
        raise Invalid(f"In {text!r}, a * can only be the first label; write it like *.example.com.")
    host = normal_host(name)
    if wildcard and is_address(host):
        raise Invalid(f"In {text!r}, a * cannot precede an IP address; write it in full.")
    return wildcard + host


def host_matches(pattern: str, host: str) -> bool:
    """Whether a normalised pattern covers a normalised host. `*.a.com` does not cover `a.com`."""
    return host.endswith(pattern[1:]) if pattern[0] == "*" else host == pattern


def is_address(host: str) -> bool:
    """Whether a normalised host is an IP address rather than a name."""
    return ":" in host or host.rpartition(".")[2].isdigit()
