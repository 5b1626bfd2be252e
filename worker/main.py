"""The worker process: one per host."""

import asyncio
import ctypes
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta

import structlog
import uvloop
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from midwatch.activities.billing import BillingSteps
from midwatch.activities.decisions import Decisions
from midwatch.activities.sandboxed import Sandboxed
from midwatch.model.errors import Unavailable
from midwatch.model.runs.run import Status
from midwatch.model.runs.temporal_names import TASK_QUEUE, host_queue
from midwatch.records import runs
from midwatch.sandbox.registry import Sandboxes
from midwatch.service import temporal_client
from midwatch.service.admin import setup
from midwatch.service.attempts.executor import Executor
from midwatch.service.attempts.gateway_host import HostGateway
from midwatch.service.context import open_context
from midwatch.settings import Settings
from midwatch.telemetry import metrics
from midwatch.telemetry.steps import ObservedSteps
from midwatch.worker.host_heartbeat import HostHeartbeat
from midwatch.worker.identity import claimed_host_id
from midwatch.worker.periodic import doing_chores
from midwatch.worker.pool import Pool
from midwatch.worker.reaper import Reaper
from midwatch.workflows.billing import PushLedger
from midwatch.workflows.run_task import RunTask

_log = structlog.get_logger()

# Each open poll of a host that freezes swallows a task until that times out.
_POLLERS = PollerBehaviorSimpleMaximum(2)
_DECISIONS_AT_ONCE = 16  # They queue for the database anyway.


def work(settings: Settings) -> None:
    _share_one_heap()
    with claimed_host_id(settings.home) as host_id, open_context(settings) as ctx:
        setup.prepare(ctx)
        setup.prepare_temporal(ctx)
        installation_id = ctx.keyring.installation().mac("installation id", b"")[:8].hex()
        with (
            closing(Sandboxes(settings, installation_id, host_id)) as sandboxes,
            closing(HostGateway(ctx)) as gateway,
            closing(Pool(sandboxes, settings)) as pool,
        ):
            sandboxes.check()
            host = Executor(ctx, host_id, sandboxes, pool.take, gateway)
            presence, reaper = HostHeartbeat(host), Reaper(host, pool.idle_ids)
            reaper.resume()
            presence.beat()
            with doing_chores(host, pool, presence, reaper):
                uvloop.run(_serve(host, presence))


def _share_one_heap() -> None:
    """glibc gives threads heaps of their own, where what one step frees is no use to the next."""
    most_arenas = -8  # M_ARENA_MAX in mallopt(3).
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(most_arenas, 1)


async def _serve(host: Executor, presence: HostHeartbeat) -> None:
    settings, signals = host.ctx.settings, asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    shared, own = _workers(await temporal_client.connect(settings, host.ctx.keyring), host)
    async with shared, own:
        with metrics.serving(settings.metrics_listen):
            _log.info("worker ready", host=host.id)
            await signals.get()
            await _drain(host, presence, signals)


def _workers(client: Client, host: Executor) -> tuple[Worker, Worker]:
    shared = Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[RunTask, PushLedger],
        # Temporal's checks for determinism would import the code anew for each run. The replay
        # tests run under them instead.
        workflow_runner=UnsandboxedWorkflowRunner(),
        activities=[*Decisions(host.ctx).all(), BillingSteps(host.ctx).push_events],
        activity_executor=ThreadPoolExecutor(_DECISIONS_AT_ONCE),
        interceptors=[ObservedSteps()],
        max_concurrent_activities=_DECISIONS_AT_ONCE,
        max_cached_workflows=500,
        workflow_task_poller_behavior=_POLLERS,
        activity_task_poller_behavior=_POLLERS,
        # How long a workflow that a dead worker had cached waits for another.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
    )
    own = Worker(
        client,
        task_queue=host_queue(host.id),
        activities=Sandboxed(host).all(),
        interceptors=[ObservedSteps()],
        # A step that waited here for long would be taken for the sign of a dead host.
        max_concurrent_activities=4 * host.ctx.settings.host_slots,
        activity_task_poller_behavior=_POLLERS,
        max_heartbeat_throttle_interval=timedelta(seconds=3),
    )
    return shared, own


async def _drain(host: Executor, presence: HostHeartbeat, signals: asyncio.Queue[None]) -> None:
    """Take no more runs, and give those here a while. The rest run on, for the next worker."""

    def busy() -> bool:
        with host.ctx.db.read() as tx:
            return runs.find(tx, status=Status.RUNNING, host_id=host.id) is not None

    _log.info("draining; a second signal ends the worker at once")
    presence.draining = True
    deadline = time.monotonic() + host.ctx.settings.drain_timeout.total_seconds()
    with suppress(Unavailable):
        await asyncio.to_thread(presence.beat)
        while signals.empty() and time.monotonic() < deadline and await asyncio.to_thread(busy):
            await asyncio.sleep(0.2)
