"""What an installer may reach."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from midwatch.model.errors import Invalid
from midwatch.model.network.addresses import Endpoint
from midwatch.model.network.hostnames import DEFAULT_PORTS, Destination, normal_host, split_port
from midwatch.model.network.policy import Policy, PolicyDecision
from midwatch.model.network.rules import Call, Rule, parse_rule
from midwatch.model.network.traffic import is_install

_URL = re.compile(rb"(https?)://(?:[^\s/@\"']{0,500}@)?([\w.-]{1,253}(?::\d{1,5})?)")
_MAX_PORTS = 20


def destinations_in(texts: Iterable[bytes]) -> set[Destination]:
    found = set()
    for scheme, authority in {match for text in texts for match in _URL.findall(text)}:
        with suppress(Invalid):
            host, port = split_port(authority.decode())
            port = port or DEFAULT_PORTS[scheme.decode()]
            found.add(Destination(scheme.decode(), normal_host(host), port))
    return found


@dataclass(frozen=True)
class InstallerPolicy(Policy):
    """Downloads from public hosts, and from the internal ones that were named as sources."""

    # The operator's other internal services, of which only package files may be read. An index
    # may keep its files on such a host.
    unnamed: frozenset[Endpoint] = frozenset()

    @classmethod
    def reading(cls, named: Collection[Destination], internal: Iterable[Endpoint]) -> Self:
        ports = sorted({(to.scheme, to.port) for to in named})[:_MAX_PORTS]
        origins = ["*", *(f"{scheme}://*:{port}" for scheme, port in ports)]
        # git fetches with a POST.
        rules = [f"GET {o}" for o in origins] + [f"POST {o}/**/git-upload-pack" for o in origins]
        unnamed = frozenset(internal) - {(to.host, to.port) for to in named}
        # The sandbox holds no file that a leak check could look for.
        return cls(tuple(map(parse_rule, rules)), (), (), (), ("*",), unnamed=unnamed)

    def decide(
        self, call: Call, in_body: Collection[Rule] = (), narrowed: Iterable[int] = ()
    ) -> PolicyDecision:
        to = call.destination
        if (to.host, to.port) in self.unnamed and not is_install(call, {}):
            return PolicyDecision("deny", "denied", "internal hosts")
        return super().decide(call)
