"""What an attempt may do now: its task's policy plus the run's state, cached from the database."""

import asyncio
import contextlib
import math
import time
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, Protocol

from midwatch.gateway.decision_log import Flow, is_denial
from midwatch.gateway.messages import Refusal
from midwatch.gateway.tokens import Lease, expired
from midwatch.model.errors import Fenced, MidwatchError
from midwatch.model.llm.unmetered import suggest_rule
from midwatch.model.network.freshness import FRESHNESS
from midwatch.model.network.policy import Policy, PolicyDecision
from midwatch.model.task import TaskSpec
from midwatch.model.units import pluralize

GateKind = Literal["request", "install", "mcp", "unlisted"]

_BURST_SECONDS = 60
_WHY = {
    "not_allowed": "no rule allows it; add this line to the task's `allow`: {suggestion}",
    "ambiguous_path": "its path has `..` or is otherwise ambiguous; send a plain path.",
    "denied": "it matches the task's `deny` rule {rule}.",
    "restricted": "{rule} was withdrawn from this run.",
    "narrowed": "the run has used {rule}, and its `narrow` entry does not list this.",
}


@dataclass(frozen=True)
class RunState:
    current: bool = False  # The attempt is the run's current one, and is not revoked.
    paused: bool = False  # Paused, or waiting at a gate.
    denied: tuple[str, ...] = ()
    revoked: frozenset[str] = frozenset()
    budget: Decimal | None = None
    narrowed: frozenset[int] = frozenset()
    version: int = 0  # The newest workspace version that live sync may bring to the job.


class GatewayStore(Protocol):
    """The attempt's rows in the database. Every call blocks."""

    def run_state(self) -> RunState: ...
    def workspace_secrets(self) -> dict[bytes, str]: ...
    def narrow(self, entries: frozenset[int]) -> None: ...
    def trigger_alarm(self, action: Literal["revoke", "pause"], why: str) -> None: ...
    def pass_gate(self, kind: GateKind, detail: str) -> bool: ...


class LivePolicy:
    def __init__(self, spec: TaskSpec, lease: Lease, store: GatewayStore) -> None:
        self.lease = lease
        self.policy = Policy.of(spec)
        self.state = RunState()
        self._alarms = spec.alarms
        self._store = store
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._narrowed: frozenset[int] = frozenset()  # Includes entries not yet stored.
        self._denials: deque[float] = deque(maxlen=spec.alarms.denials)

    async def refresh(self, within: float = FRESHNESS) -> None:
        """Reload the run's state if the last read began more than `within` seconds ago."""
        oldest = time.monotonic() - within
        if self._read_at >= oldest:
            return
        async with self._reading:
            if self._read_at >= oldest:
                return
            begun = time.monotonic()
            try:
                state = await asyncio.to_thread(self._store.run_state)
            except MidwatchError as error:
                raise refusal_for(error) from None
            if state.denied != self.state.denied:
                self.policy = self.policy.restricted(state.denied)
            self.state, self._read_at = state, begun
            self._narrowed |= state.narrowed

    async def until_resumed(self) -> None:
        """Wait out a pause. Freezing takes a moment, and requests sent in it must wait too."""
        await self.refresh()
        while self.state.paused:
            await asyncio.sleep(FRESHNESS / 2)
            await self.refresh()

    def decide(self, flow: Flow) -> PolicyDecision:
        """Return allow or ask, based on the cached state. A denial is raised as Refusal."""
        if not self.state.current:
            raise _attempt_over()
        if not self.lease.live:
            raise expired()
        if withdrawn := flow.secrets & self.state.revoked:
            raise Refusal(403, "secret_revoked", f"{min(withdrawn)} was withdrawn from this run.")
        narrowed = self._narrowed - flow.narrows
        decision_inputs = (self.state.denied, flow.in_body, narrowed)
        if flow.decision is None or flow.decision_inputs != decision_inputs:
            flow.decision = self.policy.decide(flow.call, flow.in_body, narrowed)
            flow.decision_inputs = decision_inputs
        decision = flow.decision
        if decision.action != "deny":
            return decision
        if decision.reason == "not_allowed":
            flow.suggestion = suggest_rule(self.policy, flow.call)
        why = _WHY[decision.reason].format(rule=decision.rule, suggestion=flow.suggestion)
        if decision.reason == "not_allowed" and not flow.suggestion:
            why = "no rule allows it, and no budget could stop it; use a route that is metered."
        raise Refusal(
            403, decision.reason, f"Midwatch denied a request to {flow.call.destination}: {why}"
        )

    async def confirm(self, flow: Flow) -> None:
        """Recheck an open flow. Call this before sending each further piece."""
        await self.until_resumed()
        self.decide(flow)

    async def authorize(self, flow: Flow) -> None:
        """The last check before a flow is sent. It applies any `narrow` entry that it triggers."""
        flow.sent_at = flow.sent_at or time.monotonic()
        await self.refresh()
        self.decide(flow)
        if not self.policy.narrow:
            return
        host, entries = flow.call.destination.host, enumerate(self.policy.narrow)
        triggered = frozenset(n for n, entry in entries if entry.triggered_by(host, flow.secrets))
        flow.narrows |= triggered - self._narrowed
        self._narrowed |= triggered
        # Store the narrowing before sending, so that it still applies after a crash.
        if not triggered <= self.state.narrowed:
            async with self._writing:
                if not triggered <= self.state.narrowed:
                    try:
                        await asyncio.to_thread(self._store.narrow, triggered)
                    except MidwatchError as error:
                        raise refusal_for(error) from None
                    await self.refresh(0)

    async def check_alarms(self, refusal: Refusal) -> None:
        """Trigger the task's `alarms` action if this refusal calls for it, before replying."""
        if not is_denial(refusal):
            return
        now, alarms = time.monotonic(), self._alarms
        self._denials.append(now)
        if refusal.reason == "leak" and alarms.on_leak != "nothing":
            await self._trigger(alarms.on_leak, "it tried to send a secret out")
        burst = len(self._denials) == alarms.denials and now - self._denials[0] < _BURST_SECONDS
        if burst and alarms.on_denials != "nothing":
            self._denials.clear()
            requests = pluralize(alarms.denials, "request was", "requests were")
            await self._trigger(alarms.on_denials, f"{requests} denied in a minute")

    async def _trigger(self, action: Literal["revoke", "pause"], why: str) -> None:
        async with self._writing:
            # The request is refused anyway, and while the database is down so are all others.
            with contextlib.suppress(MidwatchError, Refusal):
                await asyncio.to_thread(self._store.trigger_alarm, action, why)
                await self.refresh(0)


def refusal_for(error: MidwatchError) -> Refusal:
    if isinstance(error, Fenced):
        return _attempt_over()
    return Refusal(503, "unavailable", "Midwatch cannot reach its database; try again shortly.")


def _attempt_over() -> Refusal:
    return Refusal(403, "token", "This attempt is over, and its token is revoked.")
