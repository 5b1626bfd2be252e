"""Recognises DNS over HTTPS and package downloads, on any host."""

import re
from collections.abc import Mapping

from midwatch.model.network.rules import Call

_RESOLVERS = (
    ".dns.google",
    ".dns.google.com",
    ".cloudflare-dns.com",
    ".one.one.one.one",
    ".dns.quad9.net",
    ".doh.opendns.com",
    ".dns.nextdns.io",
    ".dns.adguard-dns.com",
    ".dns.alidns.com",
    ".doh.pub",
)
_DNS_TYPE = re.compile(rb"application/(?:oblivious-)?dns[-+](?:message|json|udpwireformat)", re.I)
# A base64 DNS query: any id and flags, then one question and no answers.
_DNS_QUERY = re.compile(rb"(?:^|&)(?:dns=[\w-]{5}[AQgw]ABAAAAAA|ct=application(?:/|%2[Ff])dns)")

_PACKAGE_PATH = re.compile(
    rb"\.(?:whl|whl\.metadata|egg|deb|rpm|gem|crate|conda|nupkg)$"
    rb"|/simple/[\w.-]+/$|/packages/.+\.(?:tar\.gz|zip)$|/-/[^/]+\.tgz$|/@v/[^/]+$"
    rb"|/repodata\.json(?:\.\w+)?$|/api/v1/crates/[^/]+/[^/]+/download$"
)
_PACKAGE_TYPE = re.compile(rb"application/vnd\.(?:pypi\.simple|npm\.install)")
_INSTALLER = re.compile(
    rb"(?:pip|uv|poetry|pdm|npm|pnpm|yarn|cargo|conda|(?:lib|micro)?mamba|bundler|RubyGems"
    rb"|Composer|Apache-Maven|Gradle|Debian APT-HTTP)[/ ]"
)
_READS = frozenset({"GET", "HEAD"})


def is_dns(call: Call, query: bytes, fields: Mapping[bytes, bytes]) -> bool:
    """Whether this is DNS over HTTPS, by which an allowed host would carry data to any other."""
    path = (call.path.lenient or call.path.strict).lower() if call.path else b""
    names = {pair.partition(b"=")[0] for pair in query.split(b"&")}
    return bool(
        b"/dns-query" in path
        or (path == b"/resolve" and {b"name", b"type"} <= names)
        or _DNS_QUERY.search(query)
        or _DNS_TYPE.search(fields.get(b"content-type", b"") + fields.get(b"accept", b""))
        or f".{call.destination.host}".endswith(_RESOLVERS)
    )


def is_install(call: Call, fields: Mapping[bytes, bytes]) -> bool:
    """Whether this fetches a package or looks one up, in a public index or a private one."""
    if call.path is None or call.methods.isdisjoint(_READS):
        return False
    return bool(
        any(_PACKAGE_PATH.search(reading[-512:]) for reading in call.path if reading)
        or _PACKAGE_TYPE.search(fields.get(b"accept", b""))
        or _INSTALLER.match(fields.get(b"user-agent", b""))
    )
