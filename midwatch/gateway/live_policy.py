"""What an attempt may do at this moment. The records are the authority; this is a fresh reading."""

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
from midwatch.model.network.lease import FRESHNESS
from midwatch.model.network.policy import Policy, PolicyDecision
from midwatch.model.task import TaskSpec

_BURST_SECONDS = 60
_WHY = {
    "not_allowed": "no rule allows it; add this line to the task's `allow`: {remedy}",
    "ambiguous_path": "its path climbs with `..` or reads in more than one way; send a plain path.",
    "denied": "it matches the task's `deny` rule {rule}.",
    "restricted": "{rule} was withdrawn from this run.",
    "narrowed": "the run has used {rule}, and its `narrow` entry does not list this.",
}


@dataclass(frozen=True)
class RunState:
    current: bool = False  # The attempt is the run's present one, and not revoked.
    held: bool = False  # Paused, or waiting at a gate.
    denied: tuple[str, ...] = ()
    revoked: frozenset[str] = frozenset()
    budget: Decimal | None = None
    narrowed: frozenset[int] = frozenset()
    version: int = 0  # The newest from which live sync may bring the job files.


class GatewayStore(Protocol):
    """The attempt's records. Every call blocks."""

    def standing(self) -> RunState: ...
    def workspace_secrets(self) -> dict[bytes, str]: ...
    def narrow(self, subsets: frozenset[int]) -> None: ...
    def sound_alarm(self, action: Literal["revoke", "pause"], why: str) -> None: ...
    def pass_gate(self, kind: Literal["request", "install"], detail: str) -> bool: ...


class LivePolicy:
    def __init__(self, spec: TaskSpec, lease: Lease, keeper: GatewayStore) -> None:
        self.lease = lease
        self.policy = Policy.of(spec)
        self.standing = RunState()
        self._alarms = spec.alarms
        self._keeper = keeper
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._writing = asyncio.Lock()
        self._narrowed: frozenset[int] = frozenset()  # Ahead of the records while they are written.
        self._denials: deque[float] = deque(maxlen=spec.alarms.denials)

    async def refresh(self, within: float = FRESHNESS) -> None:
        """Make sure that the reading was begun at most this long ago."""
        oldest = time.monotonic() - within
        if self._read_at >= oldest:
            return
        async with self._reading:
            if self._read_at >= oldest:
                return
            begun = time.monotonic()
            try:
                standing = await asyncio.to_thread(self._keeper.standing)
            except MidwatchError as error:
                raise unrecorded(error) from None
            if standing.denied != self.standing.denied:
                self.policy = self.policy.restricted(standing.denied)
            self.standing, self._read_at = standing, begun
            self._narrowed |= standing.narrowed

    async def until_resumed(self) -> None:
        """A sandbox takes a moment to freeze, and nothing that it sends in it may leave."""
        await self.refresh()
        while self.standing.held:
            await asyncio.sleep(FRESHNESS / 2)
            await self.refresh()

    def decide(self, flow: Flow) -> PolicyDecision:
        """Allow or ask, under the last reading. Anything else is raised as a refusal."""
        if not self.standing.current:
            raise _over()
        if not self.lease.live:
            raise expired()
        if withdrawn := flow.secrets & self.standing.revoked:
            raise Refusal(403, "secret_revoked", f"{min(withdrawn)} was withdrawn from this run.")
        narrowed = self._narrowed - flow.narrows
        grounds = (self.standing.denied, flow.in_body, narrowed)
        if flow.verdict is None or flow.grounds != grounds:
            flow.verdict = self.policy.decide(flow.call, flow.in_body, narrowed)
            flow.grounds = grounds
        verdict = flow.verdict
        if verdict.action != "deny":
            return verdict
        if verdict.reason == "not_allowed":
            flow.remedy = self.policy.remedy(flow.call)
        why = _WHY[verdict.reason].format(rule=verdict.rule, remedy=flow.remedy)
        raise Refusal(
            403, verdict.reason, f"Midwatch denied a request to {flow.call.destination}: {why}"
        )

    async def confirm(self, flow: Flow) -> None:
        """Call it before each further piece of an open flow goes out."""
        await self.until_resumed()
        self.decide(flow)

    async def clear(self, flow: Flow) -> None:
        """The last check before a flow goes out, and the moment at which it narrows the run."""
        flow.left_at = flow.left_at or time.monotonic()
        await self.refresh()
        self.decide(flow)
        if not self.policy.narrow:
            return
        host, subsets = flow.call.destination.host, enumerate(self.policy.narrow)
        set_off = frozenset(n for n, subset in subsets if subset.set_off_by(host, flow.secrets))
        flow.narrows |= set_off - self._narrowed
        self._narrowed |= set_off
        # Recorded first: what the job learns from this reply must not outlive the narrowing.
        if not set_off <= self.standing.narrowed:
            async with self._writing:
                if not set_off <= self.standing.narrowed:
                    try:
                        await asyncio.to_thread(self._keeper.narrow, set_off)
                    except MidwatchError as error:
                        raise unrecorded(error) from None
                    await self.refresh(0)

    async def react(self, refusal: Refusal) -> None:
        """Sound the task's alarm, if this refusal is cause for one. The job hears of it after."""
        if not is_denial(refusal):
            return
        now, alarms = time.monotonic(), self._alarms
        self._denials.append(now)
        if refusal.reason == "leak" and alarms.on_leak != "nothing":
            await self._sound(alarms.on_leak, "it tried to send a secret out")
        burst = len(self._denials) == alarms.denials and now - self._denials[0] < _BURST_SECONDS
        if burst and alarms.on_denials != "nothing":
            self._denials.clear()
            await self._sound(
                alarms.on_denials, f"{alarms.denials} requests were denied in a minute"
            )

    async def _sound(self, action: Literal["revoke", "pause"], why: str) -> None:
        async with self._writing:
            # The job is refused either way, and without the records nothing else goes out.
            with contextlib.suppress(MidwatchError, Refusal):
                await asyncio.to_thread(self._keeper.sound_alarm, action, why)
                await self.refresh(0)


def unrecorded(error: MidwatchError) -> Refusal:
    if isinstance(error, Fenced):
        return _over()
    return Refusal(503, "unavailable", "Midwatch cannot reach its records; try again shortly.")


def _over() -> Refusal:
    return Refusal(403, "token", "This attempt is over, and its token is revoked.")
