"""Which requests to a provider can cost money that the gateway cannot count."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_plus

from midwatch.model.errors import Invalid
from midwatch.model.llm.providers import (
    PROVIDERS,
    Dialect,
    charges_for_models,
    endpoint_of,
    socket_endpoint_of,
)
from midwatch.model.network.egress_log import REMEDIES, Denial
from midwatch.model.network.hostnames import host_matches
from midwatch.model.network.policy import Policy
from midwatch.model.network.rules import Call, Rule, parse_rule, rule_for
from midwatch.model.task import TaskSpec

_FREE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE"})
# Uploads, token counts, cancellations, and the settings and telemetry of Anthropic's clients.
_FREE_WRITES = re.compile(
    r"(?:/openai|/api|/upload)?/v1(?:beta)?/(?:files|uploads(?:/[\w-]+/(?:parts|complete))?"
    r"|responses/input_tokens|[\w/-]+[/:]cancel)"
    r"|/api/(?:claude_code|claude_cli|event_logging|eval|hello)(?:/[\w-]+)*",
    re.ASCII,
)
_PLAIN_PATH = re.compile(r"(?:/[\w-][\w.:-]*)+", re.ASCII)
_SOCKET_PATH = re.compile(r"\*|realtime|/live|/ws/|stream-input", re.IGNORECASE)
_WORD = re.compile(r"[a-z_-]{1,20}|v[0-9][a-z0-9]{0,8}|[\w.-]*(:[a-zA-Z]{1,30})", re.ASCII)
_SHOWN_SEGMENTS = 6
_HOST = re.compile(r"://([^/:\s]+)")
_PARTIAL_REPLY = re.compile(r"(?:\A|[&;])\$?(?:fields=|callback=|alt=(?!json|sse))", re.IGNORECASE)


def is_plain(path: str) -> bool:
    """Whether every server reads this path, as it was sent, in the same way."""
    return _PLAIN_PATH.fullmatch(path) is not None


def is_free(host: str, method: str, sent_path: str) -> bool:
    """Whether an HTTP request is known to cost nothing."""
    if method in _FREE_METHODS or not charges_for_models(host):
        return True
    if not is_plain(path := sent_path.removesuffix("/")):
        return False
    endpoint = endpoint_of(host, method, path)
    if endpoint and endpoint.dialect in (Dialect.FREE, Dialect.LOOKUP):
        return True
    return _FREE_WRITES.fullmatch(path) is not None


def may_omit_usage(query: str, header_names: Iterable[bytes]) -> bool:
    """Whether a request asks Google for only some fields of the reply, or for another format."""
    masked = any(name.lower() == b"x-goog-fieldmask" for name in header_names)
    return masked or _PARTIAL_REPLY.search(unquote_plus(query)) is not None


def route_name(method: str, host: str, path: str) -> str:
    """A request for a warning: without ids, and so without anything secret."""
    words = [_WORD.fullmatch(part) for part in path.split("/")[1 : _SHOWN_SEGMENTS + 1]]
    shown = ("*" if not word else f"*{word[1]}" if word[1] else word[0] for word in words)
    return f"{method} {host}/{'/'.join(shown)}"


def opens_unmetered(rule: Rule) -> bool:
    """Whether this `allow` or `ask` rule lets a job reach a route that is not metered."""
    return any(_opens_unmetered(rule, host) for host in _provider_hosts(rule))


def suggest_rule(policy: Policy, call: Call) -> str | None:
    """The `allow` line for a denied call, unless that would open an unmetered route."""
    if not charges_for_models(call.destination.host):
        return policy.suggest_rule(call)
    line = rule_for(call, exact=True)
    return line if may_be_advised(line) else None


def may_be_advised(line: str) -> bool:
    """Whether this is a valid `allow` line that opens no unmetered route."""
    try:
        return not opens_unmetered(parse_rule(line))
    except Invalid:
        return False


def remedy_for(denial: Denial) -> str | None:
    """What to do about a denial that no `allow` line should settle."""
    host = _HOST.search(denial["request"])
    no_line = denial["reason"] == "not_allowed" and not denial["allow"]
    if no_line and host and charges_for_models(host[1]):
        return f"No rule allows it, and none is suggested: {REMEDIES['unmetered']}"
    return REMEDIES.get(denial["reason"])


def unmetered_rules(spec: TaskSpec) -> list[str]:
    """The task's rules under which it can spend on models without being counted."""
    if spec.refuses_unmetered:
        return []
    policy = Policy.of(spec)
    return [rule.text for rule in policy.allow + policy.ask if opens_unmetered(rule)]


def budget_warnings(spec: TaskSpec) -> list[str]:
    if not spec.has_budget or not (rules := unmetered_rules(spec)):
        return []
    return [
        f"The rule {rules[0]} also opens routes that are not metered, such as batches, and the "
        "budget does not stop those; add `unmetered: refuse` to the task."
    ]


def _provider_hosts(rule: Rule) -> Iterator[str]:
    if charges_for_models(rule.host):
        yield rule.host
    else:
        yield from (
            h for provider in PROVIDERS for h in provider.hosts if host_matches(rule.host, h)
        )


def _opens_unmetered(rule: Rule, host: str) -> bool:
    if rule.path is None:
        return True
    pattern = str(rule.path)
    path, methods = re.sub(r"\*+", "x", pattern), rule.methods or {"GET", "POST"}
    known = socket_endpoint_of(host, path) or any(endpoint_of(host, m, path) for m in methods)
    if "GET" in methods and _SOCKET_PATH.search(pattern) and ("**" in pattern or not known):
        return True  # A WebSocket handshake is a GET.
    return any(
        not (is_free(host, method, path) or _is_metered(host, method, path)) for method in methods
    )


def _is_metered(host: str, method: str, path: str) -> bool:
    endpoint = endpoint_of(host, method, path)
    return endpoint is not None and endpoint.dialect not in (Dialect.FREE, Dialect.LOOKUP)
