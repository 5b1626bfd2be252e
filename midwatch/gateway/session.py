"""All that serves one attempt."""

import asyncio
import contextlib
import ssl
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from midwatch.gateway.authority import Authority
from midwatch.gateway.credentials.broker import Credentials
from midwatch.gateway.decision_log import DecisionLog, Flow
from midwatch.gateway.dialling import Dialler
from midwatch.gateway.gates import Gates
from midwatch.gateway.inspection import Inspector
from midwatch.gateway.live_policy import GatewayStore, LivePolicy, unrecorded
from midwatch.gateway.messages import Refusal
from midwatch.gateway.tokens import Lease
from midwatch.gateway.upstream import Upstreams
from midwatch.model.errors import MidwatchError
from midwatch.model.network.addresses import Endpoint
from midwatch.model.network.rules import Call
from midwatch.model.secrets.leaks import Detector
from midwatch.model.task import TaskSpec
from midwatch.model.units import GiB


@dataclass(frozen=True)
class Limits:
    """What one sandbox may take of its host."""

    connections: int = 256  # More wait their turn.
    head_seconds: float = 75  # For a whole request head, the wait for it included.
    idle_seconds: float = 3600  # Of silence within a request, a response or a tunnel.
    # After a gate, by when a client whose timeout passed in the pause has woken and hung up.
    waking_seconds: float = 3
    spool_bytes: int = 6 * GiB  # On disk at once, of bodies that must be read twice.


@dataclass(frozen=True)
class Shared:
    """What the attempts on a host have in common."""

    authority: Authority
    upstream_tls: ssl.SSLContext
    limits: Limits


class AttemptSession:
    def __init__(
        self,
        shared: Shared,
        spec: TaskSpec,
        lease: Lease,
        keeper: GatewayStore,
        credentials: Credentials,
        mapped: Mapping[Endpoint, Endpoint],
        entries: dict[str, int],
    ) -> None:
        # Its own threads, so that one job's slow names and large bodies delay no other's.
        self._threads = ThreadPoolExecutor(4, "gateway")
        self._keeper = keeper
        self._detector = Detector()
        self._learning = asyncio.Lock()
        self._learnt = -1  # Up to which version.
        self.authority, self.limits = shared.authority, shared.limits
        self.credentials = credentials
        self.permit = LivePolicy(spec, lease, keeper)
        self.journal = DecisionLog(self._detector, entries)
        self.dialler = Dialler(mapped, shared.upstream_tls, self._threads)
        self.upstreams = Upstreams(self.dialler, self.journal.count)
        self.inspector = Inspector(self._detector, self._threads)
        self.gates = Gates(spec.gates.install, keeper, self.journal)
        self.spooled = 0

    async def prepare(self) -> None:
        """Learn the workspace's secrets. A job that never connects does not pay for this."""
        await self.permit.refresh()
        if self._learnt >= (version := self.permit.standing.version):
            return
        async with self._learning:
            if self._learnt < version:
                try:
                    await asyncio.get_running_loop().run_in_executor(self._threads, self._learn)
                except MidwatchError as error:
                    raise unrecorded(error) from None
                self._learnt = version

    async def refuse(self, flow: Flow, refusal: Refusal) -> None:
        if not flow.noted:
            self.journal.note(flow, refusal.status, refusal)
            await self.permit.react(refusal)

    async def tidy(self) -> None:
        if self.upstreams.has_idle:
            with contextlib.suppress(Refusal):
                await self.permit.refresh()
            withdrawn = self.permit.policy.withdrawn
            self.upstreams.drop_idle(lambda to: any(rule.touches(Call(to)) for rule in withdrawn))

    async def close(self) -> None:
        try:
            await self.credentials.close()  # It may still be metering a reply.
        finally:
            self.upstreams.close()
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _learn(self) -> None:
        self._detector.learn(self._keeper.workspace_secrets())
