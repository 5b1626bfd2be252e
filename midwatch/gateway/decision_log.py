"""Gathers an attempt's decisions in memory, to be recorded in batches."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from midwatch.gateway.messages import Refusal
from midwatch.gateway.tokens import MARK
from midwatch.model.network.egress_log import ENTRIES, MAX_KINDS, OTHERS, Batch, DenialKind
from midwatch.model.network.policy import PolicyDecision
from midwatch.model.network.rules import Call, Rule
from midwatch.model.secrets.leaks import Detector
from midwatch.model.text.escape import visible
from midwatch.telemetry import metrics

_LONGEST = 300
_WITHHELD = "[withheld]"


@dataclass(slots=True, eq=False)
class Flow:
    """One request, or one raw connection, from the decision on it to its end."""

    call: Call
    secrets: set[str] = field(default_factory=set)
    in_body: tuple[Rule, ...] = ()
    verdict: PolicyDecision | None = None
    grounds: object = None  # What the verdict rests on. While that is the same, so is the verdict.
    gate: str | None = None  # The kind of gate that it passed.
    remedy: str | None = None
    left_at: float | None = None  # When it was cleared to go out, on the monotonic clock.
    narrows: frozenset[int] = frozenset()  # The subsets that it set off, which do not stop it.
    noted: bool = False


class DecisionLog:
    def __init__(self, detector: Detector, entries: dict[str, int]) -> None:
        """`entries` says how many of each outcome the run has in the audit trail already."""
        self._taints = lru_cache(maxsize=256)(lambda text: MARK in text or detector.taints(text))
        self._entries = Counter(entries)
        self._batch = Batch()

    def take(self) -> Batch:
        batch, self._batch = self._batch, Batch()
        return batch

    def count(self, sent: int, received: int) -> None:
        self._batch.sent += sent
        self._batch.received += received

    def note(self, flow: Flow, status: int | None, refusal: Refusal | None = None) -> None:
        """Record how a flow was decided, once."""
        if flow.noted:
            return
        flow.noted = True
        batch = self._batch
        if refusal and is_denial(refusal):
            outcome = "denied"
            batch.denied += 1
            metrics.DENIALS.labels(refusal.reason).inc()
            allow = flow.remedy if flow.remedy and self.safe(flow.remedy) == flow.remedy else None
            kind = DenialKind(self.label(flow.call), refusal.reason, allow)
            if kind not in batch.denials and len(batch.denials) >= MAX_KINDS:
                kind = DenialKind(OTHERS, refusal.reason, None)
            batch.denials[kind] += 1
        else:
            outcome = "allowed"
            batch.allowed += 1
        if self._entries[outcome] < ENTRIES[outcome]:
            self._entries[outcome] += 1
            batch.entries.append(self._entry(flow, outcome, status, refusal))
            return
        line = f"{outcome}: {self._origin(flow.call)}"
        if flow.secrets:
            line += f" with {', '.join(sorted(flow.secrets))}"
        if line not in batch.summary and len(batch.summary) >= MAX_KINDS:
            line = f"{outcome}: {OTHERS}"
        batch.summary[line] += 1

    def label(self, call: Call) -> str:
        """Method, host and path. Never the query, where keys and signatures tend to be."""
        path = call.path.strict.decode(errors="replace") if call.path else ""
        return self._origin(call) + self.safe(path)

    def safe(self, text: str) -> str:
        """Text of the job's own, fit to be stored and shown."""
        if self._taints(text[: 2 * _LONGEST]):
            return ("/" if text.startswith("/") else "") + _WITHHELD
        return visible(text if len(text) <= _LONGEST else f"{text[:_LONGEST]}...")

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
            "rule": flow.verdict and flow.verdict.rule,
            "gate": flow.gate,
            "secrets": sorted(flow.secrets),
        }
        return {name: value for name, value in entry.items() if value}


def is_denial(refusal: Refusal) -> bool:
    """The others tell of a failure on the way, after the request was allowed."""
    return refusal.status < 500
