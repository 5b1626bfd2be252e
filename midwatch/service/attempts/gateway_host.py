"""The gateway of one host, as its worker uses it."""

import asyncio
import contextlib
import resource
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import structlog
import uvloop

from midwatch.gateway.authority import Authority
from midwatch.gateway.dialer import verifying_context
from midwatch.gateway.listener import Listener, listen
from midwatch.gateway.session import AttemptSession, Limits, SharedResources
from midwatch.gateway.tokens import Lease, Token
from midwatch.model.errors import Fenced
from midwatch.model.network.addresses import mapped_hosts
from midwatch.model.network.egress_log import Batch
from midwatch.model.runs.run import Attempt
from midwatch.model.task import TaskSpec
from midwatch.records import attempts, egress, runs, tasks, tenants
from midwatch.records.database import Transaction
from midwatch.records.runs import Run
from midwatch.service.attempts.gateway_store import SqlGatewayStore
from midwatch.service.attempts.transcript_writer import TranscriptWriter
from midwatch.service.context import Context
from midwatch.service.secrets.secret_store import credentials_for

T = TypeVar("T")
log = structlog.get_logger()

_BATCH_SECONDS = 1.0
# The guest adds the gateway's certificate to the first file, and writes it alone to the second.
_ALL_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_TRUST = {"NODE_EXTRA_CA_CERTS": "/etc/ssl/certs/midwatch.pem"} | dict.fromkeys(
    (
        "AWS_CA_BUNDLE",
        "CARGO_HTTP_CAINFO",
        "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
        "CURL_CA_BUNDLE",
        "DENO_CERT",
        "GIT_SSL_CAINFO",
        "HTTPLIB2_CA_CERTS",
        "NIX_SSL_CERT_FILE",
        "PERL_LWP_SSL_CA_FILE",
        "PIP_CERT",
        "REQUESTS_CA_BUNDLE",
        "SSL_CERT_FILE",
    ),
    _ALL_AUTHORITIES,
)


class JobNetwork(NamedTuple):
    env: dict[str, str]
    ca_pem: str
    ports: list[int]


class SessionParts(NamedTuple):
    session: AttemptSession
    store: SqlGatewayStore
    transcript: TranscriptWriter | None


class HostGateway:
    """Runs on its own thread and loop, so that traffic cannot delay Temporal heartbeats."""

    def __init__(self, ctx: Context, limits: Limits | None = None) -> None:
        self._ctx = ctx
        installation = ctx.keyring.installation()
        self._signing_key = installation.derive("gateway token")
        self._shared = SharedResources(
            Authority(installation.derive("gateway authority")),
            verifying_context(ctx.settings.egress_ca_file),
            limits or Limits(),
        )
        mapped_hosts(ctx.settings.egress_hosts, "")  # Fail on a bad entry at startup.
        _allow_many_sockets()
        self._served: dict[Attempt, _Server] = {}
        self._opening = threading.Lock()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True)
        self._thread.start()

    def open(self, attempt: Attempt, sandbox_id: str, socket_path: Path) -> JobNetwork:
        """Start serving the attempt on this socket. Idempotent."""
        if attempt not in self._served:
            parts = self._new_session(attempt, sandbox_id)
            with self._opening, structlog.contextvars.bound_contextvars(run_id=attempt.run_id):
                if attempt not in self._served:
                    self._served[attempt] = self._call(_Server.start(parts, socket_path))
        session = self._served[attempt].session
        environment = _TRUST | session.credentials.environment
        return JobNetwork(environment, self._shared.authority.pem, session.live_policy.policy.ports)

    def issue(self, attempt: Attempt) -> Token:
        """Issue a token if the attempt is still its run's current one. Call `open` first."""
        ctx = self._ctx
        with ctx.db.write(attempt.tenant_id) as tx:
            run = _current(tx, attempt)
            if (served := self._served.get(attempt)) is None:
                raise Fenced(f"This host does not serve run {run.id}; start a new run.")
            revoked = run.restrictions.get("revoke", ())
            granted = [name for name in served.session.credentials.names if name not in revoked]
            lease = served.session.live_policy.lease
            token = lease.mint(granted, ctx.settings.token_ttl)
            attempts.update(tx, attempt, token_id=token.id)
        self._loop.call_soon_threadsafe(lease.present, token.jwt)
        return token

    def release(self, attempt: Attempt) -> None:
        """Close the attempt's connections, store its last decisions, and revoke its token."""
        if served := self._served.get(attempt):
            self._call(served.stop(last=True))
            self._served.pop(attempt, None)
        else:
            SqlGatewayStore(self._ctx, attempt, TaskSpec(command=())).record(Batch(), last=True)

    def close(self) -> None:
        """Stop serving, but revoke nothing: the next worker on this host takes the runs over."""
        if self._loop.is_closed():
            return
        self._call(self._stop_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _new_session(self, attempt: Attempt, sandbox_id: str) -> SessionParts:
        ctx = self._ctx
        with ctx.db.read() as tx:
            run = _current(tx, attempt)
            spec = tasks.spec_of(tx, run)
            mapped = mapped_hosts(ctx.settings.egress_hosts, tenants.get(tx, run.tenant_id).name)
            entries = egress.get(tx, run.id).entries
        store = SqlGatewayStore(ctx, attempt, spec)
        lease = Lease(self._signing_key, attempt, sandbox_id)
        credentials = credentials_for(ctx, attempt)
        session = AttemptSession(self._shared, spec, lease, store, credentials, mapped, entries)
        if run.learns:
            session.live_policy.policy = session.live_policy.policy.learning()
        transcript = TranscriptWriter(ctx, attempt, credentials) if spec.transcript else None
        return SessionParts(session, store, transcript)

    async def _stop_all(self) -> None:
        stops = [served.stop(last=False) for served in list(self._served.values())]
        await asyncio.gather(*stops, return_exceptions=True)
        self._served.clear()
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class _Server:
    """An attempt's listener, and the task that periodically stores its decisions."""

    def __init__(self, parts: SessionParts, listener: Listener) -> None:
        self.session, self._store, self._transcript = parts
        self._listener = listener
        if self._transcript:
            self._transcript.start()
        self._unrecorded = Batch()
        self._lock = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._recorder = asyncio.create_task(self._record_periodically())

    @classmethod
    async def start(cls, parts: SessionParts, socket_path: Path) -> "_Server":
        return cls(parts, Listener(parts.session, listen(socket_path)))

    async def stop(self, *, last: bool) -> None:
        async with self._lock:
            if not self._stopping.is_set():
                self._stopping.set()
                await self._listener.close()
                await self.session.close()
                if self._transcript:
                    await self._transcript.close()
            await self._recorder
            await self._record(last=last)

    async def _record_periodically(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _BATCH_SECONDS)
                return
            try:
                await self.session.drop_idle_upstreams()
                await self._record(last=False)
            except Exception:
                log.exception("gateway.decisions_not_stored")

    async def _record(self, *, last: bool) -> None:
        """A batch that could not be stored goes first the next time."""
        if self._unrecorded:
            await asyncio.to_thread(self._store.record, self._unrecorded)
        self._unrecorded = self.session.decisions.take()
        if self._unrecorded or last:
            await asyncio.to_thread(self._store.record, self._unrecorded, last=last)
        self._unrecorded = Batch()


def _current(tx: Transaction, attempt: Attempt) -> Run:
    run = runs.fence(tx, attempt)
    if attempts.get(tx, attempt).revoked:
        raise Fenced(f"The token of run {run.id} was revoked; start a new run.")
    return run


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 descriptors is less than two busy sandboxes may take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
