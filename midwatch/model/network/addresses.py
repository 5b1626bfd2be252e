"""Which network addresses Midwatch may connect to on a tenant's behalf."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Protocol

from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import normal_host, split_port

Endpoint = tuple[str, int]

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` passes these, in some releases of Python or in all.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # Azure's platform services, which answer only from within.
            "192.0.0.0/24",
            "192.88.99.0/24",
            "2002::/16",  # 6to4 wraps any IPv4 address.
            "3fff::/20",
        ),
    )
)


def is_public(address: str) -> bool:
    """Whether this is a machine on the internet: not private, loopback, link-local or such."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64:
            ip = IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST or ip.scope_id:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in net for net in _NOT_PUBLIC)


class SharedWith(Protocol):
    @property
    def to(self) -> str: ...
    @property
    def tenants(self) -> Sequence[str] | None: ...


def mapped_hosts(table: Mapping[str, str | SharedWith], tenant: str) -> dict[Endpoint, Endpoint]:
    """The operator's `EGRESS_HOSTS` as one tenant sees it: where each name and port leads."""
    mapped = {}
    for name, entry in table.items():
        to, tenants = (entry, None) if isinstance(entry, str) else (entry.to, entry.tenants)
        source, target = _endpoint(name), _endpoint(to)
        if tenants is None or tenant in tenants:
            mapped[source] = target
    return mapped


def _endpoint(text: str) -> Endpoint:
    try:
        host, port = split_port(text)
        if port is not None:
            return normal_host(host), port
    except Invalid:
        pass
    raise Invalid(
        f"MIDWATCH_EGRESS_HOSTS has {text!r} where a host and a port belong; "
        'write an entry like "api.corp.test:443": "10.0.0.7:8443".'
    )
