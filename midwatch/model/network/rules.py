"""One line of `allow`, `deny` or `ask`, and the requests that it covers."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import re2

from midwatch.model.errors import Invalid
from midwatch.model.network.hostnames import (
    DEFAULT_PORTS,
    Destination,
    host_matches,
    host_pattern,
    is_address,
    split_port,
)
from midwatch.model.network.urlpaths import UrlPath, possibly_matches, read_path, surely_matches
from midwatch.model.task import BodyRule

_SHAPE = re.compile(
    r"(?:(?P<methods>[A-Za-z-]+(?: *, *[A-Za-z-]+)*) +)?"
    r"(?:(?P<scheme>[A-Za-z0-9+.-]+)://)?(?P<authority>[^/\s]+)(?P<path>/\S*)?"
)
_SCHEMES = {"https": "https", "http": "http", "tcp": "tcp", "wss": "https", "ws": "http"}
_METHODS = frozenset(
    {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "TRACE", "PURGE"}
    | {"PROPFIND", "PROPPATCH", "MKCOL", "MKCALENDAR", "COPY", "MOVE", "LOCK", "UNLOCK"}
    | {"REPORT", "SEARCH"}
)
_MAX_LENGTH = 1000


class Call(NamedTuple):
    """A request as the rules see it. A raw connection has neither methods nor a path."""

    destination: Destination
    methods: frozenset[str] = frozenset()  # Several, if a header asks to override the method.
    path: UrlPath | None = None


@dataclass(frozen=True)
class Rule:
    """None stands for a part that was left out."""

    text: str
    methods: frozenset[str] | None
    scheme: str | None
    host: str
    port: int | None
    path: UrlPath | None
    body: Any = field(default=None, compare=False)  # A compiled RE2 pattern.

    @cached_property
    def scheme_ports(self) -> tuple[tuple[str, int], ...]:
        """The schemes and ports that this rule opens."""
        if self.host == "*" and not self.scheme and not self.port:
            return tuple(DEFAULT_PORTS.items())
        scheme = self.scheme or ("http" if self.port == DEFAULT_PORTS["http"] else "https")
        return ((scheme, self.port or DEFAULT_PORTS[scheme]),)

    def grants(self, call: Call) -> bool:
        """Strict matching, for `allow`: every interpretation of the call matches the rule."""
        scheme, host, port = call.destination
        return (
            host_matches(self.host, host)
            and (scheme, port) in self.scheme_ports
            and (self.methods is None or call.methods <= self.methods)
            and (self.path is None or bool(call.path and surely_matches(self.path, call.path)))
        )

    def may_match(self, call: Call) -> bool:
        """Broad matching, for `deny` and `ask`: no other scheme or encoding evades the rule."""
        _, host, port = call.destination
        if not host_matches(self.host, host):
            return False
        if self.port and port != self.port:
            return False
        if self.scheme and not self.port and port not in DEFAULT_PORTS.values():
            return False
        if call.path is None:  # A raw connection could carry any request.
            return True
        return (self.methods is None or not call.methods.isdisjoint(self.methods)) and (
            self.path is None or possibly_matches(self.path, call.path)
        )


def parse_rule(entry: str | BodyRule) -> Rule:
    if isinstance(entry, str):
        return _parse(entry.strip())
    rule = _parse(entry.request.strip())
    if rule.scheme == "tcp":
        raise _wrong(rule.text, "has a body pattern, which raw TCP cannot have; remove it")
    return replace(
        rule,
        text=f"{rule.text} with body {entry.body}",
        body=compile_pattern(entry.body, "body pattern"),
    )


def rule_for(call: Call, *, exact: bool) -> str:
    """The `allow` line for a call: its host, or with `exact` its method and path too."""
    destination = call.destination
    if exact and call.path and call.methods <= _METHODS:
        path = re.sub(rb"[^!-~]|[?#]|%(?!2F)", lambda odd: b"%%%02X" % odd[0][0], call.path.strict)
        return f"{','.join(sorted(call.methods))} {destination}{path.decode()}"
    plain = (destination.scheme, destination.port) == ("https", DEFAULT_PORTS["https"])
    return destination.host if plain else str(destination)


def _parse(text: str) -> Rule:
    shape = _SHAPE.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if not shape or "@" in shape["authority"]:
        raise _wrong(
            text, "cannot be read; write it like api.example.com or GET https://example.com/v1/**"
        )
    if "?" in text or "#" in text:
        raise _wrong(
            text, "has a query or a fragment, which rules do not match; end it before that"
        )
    scheme = shape["scheme"] and _SCHEMES.get(shape["scheme"].lower())
    if shape["scheme"] and not scheme:
        raise _wrong(text, "has an unknown scheme; use https://, http:// or tcp://host:port")
    name, port = split_port(shape["authority"])
    host = host_pattern(name)
    if is_address(host):
        raise _wrong(
            text,
            "names an address, but a sandbox reaches hosts only by name; use a name, which the "
            "operator can give it in MIDWATCH_EGRESS_HOSTS",
        )
    if scheme == "tcp" and (port is None or shape["methods"] or shape["path"]):
        raise _wrong(text, "must be a host and a port alone; write it like tcp://example.com:5432")
    return Rule(text, _methods(text, shape["methods"]), scheme, host, port, _path(shape["path"]))


def _methods(text: str, listed: str | None) -> frozenset[str] | None:
    if listed is None:
        return None
    methods = {method.strip().upper() for method in listed.split(",")}
    if unknown := methods - _METHODS:
        raise _wrong(text, f"has the unknown method {min(unknown)}; use one like GET or POST")
    return frozenset(methods | {"HEAD"} if "GET" in methods else methods)


def _path(text: str | None) -> UrlPath | None:
    if text in (None, "/**"):
        return None
    assert text is not None
    path = read_path(text.encode())
    if path.lenient is None or b".." in path.strict.split(b"/"):
        raise Invalid(f"The path {text!r} in a rule is ambiguous; remove `..` and extra encoding.")
    return path


def compile_pattern(text: str, name: str) -> Any:
    """RE2, for bytes. `name` says in an error what the pattern is for."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(text.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise Invalid(
            f"The {name} {text!r} is not valid ({cause}); write it in RE2 syntax, which has "
            "no look-around and no back-references."
        ) from None


def _wrong(text: str, fault: str) -> Invalid:
    return Invalid(f"The rule {text[:200]!r} {fault}.")
