"""The gateway of one build. It has a thread of its own, so downloads delay no job's requests."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from midwatch.gateway.credentials.broker import Credentials
from midwatch.gateway.credentials.meter import MeterConfig
from midwatch.gateway.credentials.vault import SecretSnapshot
from midwatch.gateway.live_policy import RunState
from midwatch.gateway.session import AttemptSession
from midwatch.gateway.tokens import Lease
from midwatch.model.dependencies.activity_io import BuildAttempt
from midwatch.model.dependencies.network import InstallerPolicy
from midwatch.model.errors import Fenced
from midwatch.model.llm.prices import Prices
from midwatch.model.network.addresses import mapped_hosts
from midwatch.model.network.egress_log import MAX_KINDS, Batch, DenialKind
from midwatch.model.network.hostnames import Destination, split_port
from midwatch.model.runs.run import Attempt
from midwatch.model.task import TaskSpec
from midwatch.records import secrets, tenants
from midwatch.service.attempts.gateway_host import HostGateway, JobNetwork, SessionParts
from midwatch.service.attempts.gateway_store import SqlGatewayStore
from midwatch.service.billing.model_spend import AttemptSpending
from midwatch.service.context import Context
from midwatch.service.dependencies import builds
from midwatch.service.secrets.vault import AttemptVault

_NO_TASK = TaskSpec(command=())


class BuildGateway(HostGateway):
    def __init__(
        self,
        ctx: Context,
        build: BuildAttempt,
        secret_names: tuple[str, ...],
        named: Collection[Destination],
    ) -> None:
        """`named` are the hosts that the declaration or the operator names as sources."""
        super().__init__(ctx)
        self._attempt = Attempt(build.tenant_id, build.build_id, build.number)
        self._named = named
        self._vault = _Vault(ctx, self._attempt, secret_names)
        self.requests = _Requests(ctx, self._attempt, build)

    def serve(self, sandbox_id: str, socket_path: Path) -> JobNetwork:
        return self.open(self._attempt, sandbox_id, socket_path)

    def new_token(self) -> str:
        lease = self._served[self._attempt].session.live_policy.lease
        token = lease.mint(self._vault.names, self._ctx.settings.token_ttl).jwt
        self._loop.call_soon_threadsafe(lease.present, token)
        return token

    def hosts_of(self, secret_name: str) -> list[str]:
        """Where an installer should log in with this secret."""
        secret = self._vault.read().grants[secret_name].secret
        exact = (split_port(host) for host in secret.hosts if "*" not in host)
        own = [Destination("https", host, port or 443) for host, port in exact]
        return sorted({to.authority for to in (*own, *self._named) if secret.bound_to(to)})

    def _new_session(self, attempt: Attempt, sandbox_id: str) -> SessionParts:
        with self._ctx.db.read() as tx:
            tenant = tenants.get(tx, attempt.tenant_id).name
        mapped = mapped_hosts(self._ctx.settings.egress_hosts, tenant)
        # A limited call needs a run to be admitted, so a build's calls are all refused.
        meter = MeterConfig(
            has_budget=True, refuses_unmetered=True, note_zone=None, prices=Prices({})
        )
        spending = AttemptSpending(self._ctx, attempt, _NO_TASK)
        credentials = Credentials(
            self._vault, spending, meter, lambda to: (to.host, to.port) in mapped
        )
        lease, store = Lease(self._signing_key, attempt, sandbox_id), self.requests
        session = AttemptSession(self._shared, _NO_TASK, lease, store, credentials, mapped, {})
        session.live_policy.policy = InstallerPolicy.reading(self._named, mapped)
        return SessionParts(session, store, None)


class _Vault(AttemptVault):
    """A build has no run, so nothing can be withdrawn from it, and it can pay for no model."""

    def read(self) -> SecretSnapshot:
        with self.ctx.db.read() as tx:
            rows = secrets.usable(tx, self.attempt.tenant_id, self.names) if self.names else {}
        return SecretSnapshot({name: self._grant(row) for name, row in rows.items()}, frozenset())


class _Requests(SqlGatewayStore):
    """Counts a build's requests in memory, for its log and its one entry in the audit log."""

    def __init__(self, ctx: Context, attempt: Attempt, build: BuildAttempt) -> None:
        super().__init__(ctx, attempt, _NO_TASK)
        self._build = build
        self._allowed = Counter[str]()
        self._used: set[str] = set()
        self.denials = Counter[DenialKind]()
        self.faults: dict[str, str] = {}  # For each origin that could not be used, the reason.

    def run_state(self) -> RunState:
        with self._ctx.db.read() as tx:
            try:
                builds.fence(tx, self._build)
            except Fenced:
                return RunState()
        return RunState(current=True)

    def workspace_secrets(self) -> dict[bytes, str]:
        return {}

    def record(self, batch: Batch, *, last: bool = False) -> None:
        for entry in batch.entries:
            origin = "/".join(entry["request"].rpartition(" ")[2].split("/")[:3])
            self._used.update(entry.get("secrets", ()))
            if entry["decision"] == "allowed":
                _count(self._allowed, origin, 1)
                if "reason" in entry:
                    self.faults[origin] = entry["reason"]
        for kind, count in batch.summary.items():
            if kind.startswith("allowed: ") and "://" in kind:
                _count(self._allowed, kind.split(" ")[2], count)
        for denial, count in batch.denials.items():
            _count(self.denials, denial, count)

    def summary(self) -> dict[str, Any]:
        denied = sorted({denial.request for denial in self.denials})
        return {"requests": dict(self._allowed), "denied": denied, "secrets": sorted(self._used)}


def _count(counts: Counter[Any], key: object, count: int) -> None:
    if key in counts or len(counts) < MAX_KINDS:
        counts[key] += count
