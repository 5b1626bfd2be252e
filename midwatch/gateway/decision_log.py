"""Gathers an attempt's decisions in memory, to be recorded in batches."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from midwatch.gateway.messages import Refusal
from midwatch.gateway.tokens import MARKER
from midwatch.model.network.egress_log import (
    DECLINED,
    MAX_ENTRIES,
    MAX_KINDS,
    OTHERS,
    Batch,
    DenialKind,
    entry_limit,
)
from midwatch.model.network.policy import PolicyDecision
from midwatch.model.network.rules import Call, Rule, parse_rule
from midwatch.model.runs.expectations import NO_ANSWER, with_statuses
from midwatch.model.secrets.leaks import Detector
from midwatch.model.text.escape import visible
from midwatch.telemetry import metrics

_MAX_LENGTH = 300
_WITHHELD = "[withheld]"


class McpTool(NamedTuple):
    server: str
    tool: str  # Safe to store.


@dataclass(slots=True, eq=False)
class Flow:
    """One request, or one raw connection, from the decision on it to its end."""

    call: Call
    secrets: set[str] = field(default_factory=set)
    in_body: tuple[Rule, ...] = ()
    decision: PolicyDecision | None = None
    decision_inputs: object = None  # The decision is reused until these change.
    gate: str | None = None  # The kind of gate that it passed.
    mcp_tool: McpTool | None = None  # Set if the request calls one.
    suggestion: str | None = None
    sent_at: float | None = None  # When it was authorized to be sent (monotonic clock).
    narrows: frozenset[int] = frozenset()  # `narrow` entries that it triggered and is exempt from.
    recorded: bool = False


class DecisionLog:
    def __init__(
        self, detector: Detector, entries: dict[str, int], expected: Iterable[str] = ()
    ) -> None:
        """`entries` counts the run's existing audit log entries, by outcome."""
        self._is_sensitive = lru_cache(maxsize=256)(
            lambda text: MARKER in text or detector.is_sensitive(text)
        )
        self._entries = Counter(entries)
        self._expected = {text: parse_rule(text) for text in expected}
        self._batch = Batch()

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        return batch

    def count(self, sent: int, received: int) -> None:
        self._batch.sent += sent
        self._batch.received += received

    def record(self, flow: Flow, status: int | None, refusal: Refusal | None = None) -> None:
        """Record how a flow was decided, once."""
        if flow.recorded:
            return
        flow.recorded = True
        batch = self._batch
        for text, expected in self._expected.items():
            if expected.grants(flow.call):
                answer = NO_ANSWER if refusal or not status else status
                batch.expected = with_statuses(batch.expected, {text: answer})
        if refusal and is_denial(refusal):
            outcome = "denied"
            batch.denied += 1
            metrics.DENIALS.labels(refusal.reason).inc()
            rule = flow.suggestion
            allow = rule if rule and self.safe(rule) == rule else None
            tool = f" ({'.'.join(flow.mcp_tool)})" if flow.mcp_tool else ""
            kind = DenialKind(self.label(flow.call) + tool, refusal.reason, allow)
            if kind not in batch.denials and len(batch.denials) >= MAX_KINDS:
                kind = DenialKind(OTHERS, refusal.reason, None)
            batch.denials[kind] += 1
        elif refusal and refusal.reason in DECLINED:
            outcome = "declined"
        else:
            outcome = "allowed"
            batch.allowed += 1
        limit = entry_limit(outcome, is_tool_call=flow.mcp_tool is not None)
        if self._entries[limit] < MAX_ENTRIES[limit]:
            self._entries[limit] += 1
            batch.entries.append(self._entry(flow, outcome, status, refusal))
            return
        key = f"{outcome}: {self._origin(flow.call)}"
        if flow.secrets:
            key += f" with {', '.join(sorted(flow.secrets))}"
        if key not in batch.summary and len(batch.summary) >= MAX_KINDS:
            key = f"{outcome}: {OTHERS}"
        batch.summary[key] += 1

    def label(self, call: Call) -> str:
        """Method, host and path. Never the query, where keys and signatures tend to be."""
        path = call.path.strict.decode(errors="replace") if call.path else ""
        return self._origin(call) + self.safe(path)

    def safe(self, text: str) -> str:
        """Make text from the job safe to store and show: withhold, truncate and escape."""
        if self._is_sensitive(text[: 2 * _MAX_LENGTH]):
            return ("/" if text.startswith("/") else "") + _WITHHELD
        return visible(text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}...")

    def _origin(self, call: Call) -> str:
        return f"{','.join(sorted(call.methods))} {self.safe(str(call.destination))}".lstrip()

    def _entry(
        self, flow: Flow, outcome: str, status: int | None, refusal: Refusal | None
    ) -> dict[str, Any]:
        entry = {
            "request": self.label(flow.call),
            "decision": outcome,
            "status": status,
            "reason": refusal and refusal.reason,
            "rule": flow.decision and flow.decision.rule,
            "gate": flow.gate,
            "secrets": sorted(flow.secrets),
            **(flow.mcp_tool._asdict() if flow.mcp_tool else {}),
        }
        return {name: value for name, value in entry.items() if value}


def is_denial(refusal: Refusal) -> bool:
    """A 5xx refusal is not a denial: it reports a failure after the request was allowed."""
    return refusal.status < 500 and refusal.reason not in DECLINED
