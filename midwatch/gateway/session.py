"""The gateway's state and components for one attempt."""

import asyncio
import contextlib
import ssl
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from midwatch.gateway.authority import Authority
from midwatch.gateway.credentials.broker import Credentials
from midwatch.gateway.decision_log import DecisionLog, Flow
from midwatch.gateway.dialer import Dialer
from midwatch.gateway.gates import Gates
from midwatch.gateway.inspection import Inspector
from midwatch.gateway.live_policy import GatewayStore, LivePolicy, refusal_for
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
    """Resource limits for one sandbox."""

    connections: int = 256  # Further connections wait.
    head_seconds: float = 75  # To receive a request head, including the idle time before it.
    idle_seconds: float = 3600  # Idle timeout within a request, a response or a tunnel.
    # After a gate, the time for a client that timed out during the pause to disconnect.
    resume_seconds: float = 3
    spool_bytes: int = 6 * GiB  # Total disk space for bodies that must be read twice.


@dataclass(frozen=True)
class SharedResources:
    """What the attempts on a host have in common."""

    authority: Authority
    upstream_tls: ssl.SSLContext
    limits: Limits


class AttemptSession:
    def __init__(
        self,
        shared: SharedResources,
        spec: TaskSpec,
        lease: Lease,
        store: GatewayStore,
        credentials: Credentials,
        mapped: Mapping[Endpoint, Endpoint],
        entries: dict[str, int],
    ) -> None:
        # One pool per attempt, so that a job's slow DNS lookups and scans delay no other job.
        self._threads = ThreadPoolExecutor(4, "gateway")
        self._store = store
        self._detector = Detector()
        self._loading = asyncio.Lock()
        self._loaded_version = -1  # The workspace version whose secrets are loaded.
        self.authority, self.limits = shared.authority, shared.limits
        self.credentials = credentials
        self.live_policy = LivePolicy(spec, lease, store)
        self.decisions = DecisionLog(self._detector, entries, spec.expect.requests)
        self.dialer = Dialer(mapped, shared.upstream_tls, self._threads)
        self.upstreams = Upstreams(self.dialer, self.decisions.count)
        self.inspector = Inspector(self._detector, self._threads)
        self.gates = Gates(spec.gates.install, store, self.decisions)
        self.spooled = 0

    async def prepare(self) -> None:
        """Load the workspace's secrets for the leak check, on first use and after live sync."""
        await self.live_policy.refresh()
        if self._loaded_version >= (version := self.live_policy.state.version):
            return
        async with self._loading:
            if self._loaded_version < version:
                try:
                    await asyncio.get_running_loop().run_in_executor(self._threads, self._load)
                except MidwatchError as error:
                    raise refusal_for(error) from None
                self._loaded_version = version

    async def refuse(self, flow: Flow, refusal: Refusal) -> None:
        if not flow.recorded:
            self.decisions.record(flow, refusal.status, refusal)
            await self.live_policy.check_alarms(refusal)

    async def drop_idle_upstreams(self) -> None:
        if self.upstreams.has_idle:
            with contextlib.suppress(Refusal):
                await self.live_policy.refresh()
            withdrawn = self.live_policy.policy.withdrawn
            self.upstreams.drop_idle(lambda to: any(rule.may_match(Call(to)) for rule in withdrawn))

    async def close(self) -> None:
        try:
            await self.credentials.close()  # It may still be metering a reply.
        finally:
            self.upstreams.close()
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> None:
        values = self._store.workspace_secrets()
        self._detector.set_values(values)
        self.credentials.redact.set_workspace_secrets(values, self._detector)
