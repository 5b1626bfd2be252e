"""What a run may reach. Deciding is a pure function of its policy and the request."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from midwatch.model.errors import Invalid
from midwatch.model.network import mcp
from midwatch.model.network.hostnames import DEFAULT_PORTS, Destination, host_matches, host_pattern
from midwatch.model.network.rules import Call, Rule, parse_rule, rule_for
from midwatch.model.task import BodyRule, TaskSpec

LEARNED = "--learn"  # In place of a rule, for a request that a person allowed during a try.

# Mail, SSH and the like. A job cannot bind these ports, so the guest does, to log denials.
_WELL_KNOWN_PORTS = (21, 22, 25, 110, 143, 465, 587, 853, 993, 995)
_DATABASE_PORTS = (3306, 5432, 6379, 27017)
_MAX_RULES = 1000
_MAX_PORTS = 100


class PolicyDecision(NamedTuple):
    action: Literal["allow", "ask", "deny"]
    reason: str
    rule: str | None = None  # The line that decided.


class NarrowEntry(NamedTuple):
    """An entry of `narrow`: once `secret` or `host` was used, only `allow` stays allowed."""

    secret: str | None
    host: str | None
    allow: tuple[Rule, ...]

    def triggered_by(self, host: str, secrets: Collection[str]) -> bool:
        return self.secret in secrets or bool(self.host and host_matches(self.host, host))


@dataclass(frozen=True)
class Policy:
    allow: tuple[Rule, ...]
    deny: tuple[Rule, ...]
    ask: tuple[Rule, ...]
    narrow: tuple[NarrowEntry, ...]
    unchecked: tuple[str, ...]  # Host patterns that the leak check skips.
    mcp_servers: tuple[mcp.RemoteServer, ...] = ()
    withdrawn: tuple[Rule, ...] = ()  # By `restrict`.
    # The hosts and methods that a person has allowed. None except in `try --learn`.
    learned: frozenset[tuple[Destination, frozenset[str]]] | None = None

    @classmethod
    def of(cls, spec: TaskSpec) -> Self:
        servers = mcp.remote_servers(spec)
        return cls(
            _rules(spec.allow) + tuple(rule for server in servers for rule in server.rules),
            _rules(spec.deny),
            _rules(spec.ask),
            tuple(
                NarrowEntry(
                    entry.secret, entry.host and host_pattern(entry.host), _rules(entry.allow)
                )
                for entry in spec.narrow
            ),
            tuple(parse_rule(host).host for host in spec.leak_check.skip),
            servers,
        )

    def restricted(self, denied: Iterable[str]) -> Self:
        return replace(self, withdrawn=_rules(denied))

    def learning(self) -> Self:
        return replace(self, learned=frozenset())

    def having_learned(self, call: Call) -> Self:
        return replace(self, learned=frozenset({*(self.learned or ()), call[:2]}))

    @property
    def ports(self) -> list[int]:
        """The ports on which the guest accepts connections."""
        named = {port for rule in self.allow + self.ask for _, port in rule.scheme_ports}
        named.update(() if self.learned is None else _DATABASE_PORTS)
        return sorted({*named, *DEFAULT_PORTS.values(), *_WELL_KNOWN_PORTS})

    def carries_http(self, host: str, port: int) -> bool:
        """Whether a connection is read as HTTP, with or without TLS, rather than as raw TCP."""
        for server in self.mcp_servers:
            if server.host == host and port in (server.port, *DEFAULT_PORTS.values()):
                return True
        schemes = [
            (scheme, host_matches(rule.host, host))
            for rule in self.allow + self.ask
            for scheme, rule_port in rule.scheme_ports
            if rule_port == port
        ]
        if ("tcp", True) in schemes:
            return False
        return port in DEFAULT_PORTS.values() or any(scheme != "tcp" for scheme, _ in schemes)

    def checks_leaks(self, host: str) -> bool:
        return not any(host_matches(pattern, host) for pattern in self.unchecked)

    def body_rules(self, call: Call) -> list[Rule]:
        """The rules that cannot be applied to this call without its body."""
        return [rule for rule in self.deny + self.ask if rule.body and rule.may_match(call)]

    def decide(
        self, call: Call, in_body: Collection[Rule] = (), narrowed: Iterable[int] = ()
    ) -> PolicyDecision:
        """`in_body`: the body rules that matched. `narrowed`: the active `narrow` entries."""
        for rule in self.withdrawn:
            if rule.may_match(call):
                return PolicyDecision("deny", "restricted", rule.text)
        for rule in self.deny:
            if (not rule.body or rule in in_body) and rule.may_match(call):
                return PolicyDecision("deny", "denied", rule.text)
        decision = self._granted(call, in_body)
        if decision.action != "deny":
            for entry in (self.narrow[index] for index in narrowed):
                if not any(rule.grants(call) for rule in entry.allow):
                    return PolicyDecision("deny", "narrowed", entry.secret or entry.host)
        return decision

    def suggest_rule(self, call: Call) -> str:
        """An `allow` rule for this call, with method and path if the host's rules have them."""
        host = call.destination.host
        exact = any(host_matches(r.host, host) and (r.methods or r.path) for r in self.allow)
        return rule_for(call, exact=exact)

    def _granted(self, call: Call, in_body: Collection[Rule]) -> PolicyDecision:
        allowing = next((rule.text for rule in self.allow if rule.grants(call)), None)
        if not allowing and self.learned and call[:2] in self.learned and not _is_ambiguous(call):
            allowing = LEARNED
        for rule in self.ask:
            asks = rule.may_match(call) if allowing else rule.grants(call)
            if asks and (not rule.body or rule in in_body):
                return PolicyDecision("ask", "asked", rule.text)
        if allowing:
            return PolicyDecision("allow", "allowed", allowing)
        return PolicyDecision("deny", "ambiguous_path" if _is_ambiguous(call) else "not_allowed")


def check_task(spec: TaskSpec) -> None:
    """Raise Invalid unless every network rule of the task is valid."""
    mcp.check_task(spec)
    lists = [spec.allow, spec.deny, spec.ask, spec.narrow, *(entry.allow for entry in spec.narrow)]
    if sum(map(len, lists)) > _MAX_RULES:
        raise Invalid(f"A task may have {_MAX_RULES} network rules; join some with a wildcard.")
    for entry in spec.narrow:
        if bool(entry.secret) == bool(entry.host):
            raise Invalid("An entry of `narrow` needs either `secret` or `host`; give it one.")
        if entry.secret and entry.secret not in spec.secrets:
            raise Invalid(
                f"`narrow` names {entry.secret}, which the task does not have; add it to `secrets`."
            )
    for rule in _rules(spec.leak_check.skip):
        if rule.methods or rule.path:
            raise Invalid(f"`leak_check.skip` exempts whole hosts; write {rule.host} alone.")
    if len(Policy.of(spec).ports) > _MAX_PORTS:
        raise Invalid(f"A task may reach {_MAX_PORTS} different ports; remove some rules.")


def _rules(entries: Iterable[str | BodyRule]) -> tuple[Rule, ...]:
    return tuple(map(parse_rule, entries))


def _is_ambiguous(call: Call) -> bool:
    """No path rule could allow such a call, so it is of no use to suggest one."""
    path = call.path
    return path is not None and (path.lenient is None or b".." in path.strict.split(b"/"))
