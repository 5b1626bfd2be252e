"""The worker process: one per host."""

import asyncio
import ctypes
import signal
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta

import structlog
import uvloop
from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from midwatch.activities.backup import BackupActivities
from midwatch.activities.billing import BillingActivities
from midwatch.activities.builds import BuildDecisions, BuildSteps
from midwatch.activities.decisions import CONCURRENCY, Decisions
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
from midwatch.service.context import Context, open_context
from midwatch.service.dependencies.installation import Installer
from midwatch.settings import Settings
from midwatch.telemetry import metrics
from midwatch.telemetry.steps import ObservedSteps
from midwatch.worker.disk_guard import DiskGuard
from midwatch.worker.host_heartbeat import HostHeartbeat
from midwatch.worker.identity import claimed_host_id
from midwatch.worker.periodic import periodic_jobs
from midwatch.worker.pool import Pool
from midwatch.worker.reaper import Reaper
from midwatch.workflows.backup import BackUp
from midwatch.workflows.billing import PushLedger
from midwatch.workflows.build_environment import BuildEnvironment
from midwatch.workflows.run_task import RunTask

_log = structlog.get_logger()

# If a host freezes, each of its open polls takes a task and holds it until that times out.
_POLLERS = PollerBehaviorSimpleMaximum(2)
_SHUTDOWN_SECONDS = 10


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
            heartbeat, installer = HostHeartbeat(host), Installer(host)
            reaper = Reaper(host, lambda: pool.idle_ids() + installer.sandbox_ids())
            with closing(DiskGuard(host)):
                reaper.resume()
                heartbeat.beat()
                with periodic_jobs(host, pool, heartbeat, reaper):
                    uvloop.run(_serve(host, heartbeat, installer))


def _share_one_heap() -> None:
    """By default glibc gives each thread its own arena, so freed memory is rarely reused."""
    arena_max = -8  # M_ARENA_MAX in mallopt(3).
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(arena_max, 1)


async def _serve(host: Executor, heartbeat: HostHeartbeat, installer: Installer) -> None:
    settings, signals = host.ctx.settings, asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    client = await temporal_client.connect(settings, host.ctx.keyring)

    async def until_drained() -> None:
        with metrics.serving(settings.metrics_listen):
            _log.info("worker ready", host=host.id)
            await signals.get()
            await _drain(host, heartbeat, signals)

    workers = [shared_worker(client, host.ctx), _host_worker(client, host, installer)]
    await run_workers(workers, until_drained())


async def run_workers(workers: list[Worker], until: Awaitable[object]) -> None:
    """Run them until `until` ends or one fails, and then shut them down within a time limit.

    The SDK has no limit, and on a busy machine its `finalize_shutdown` can hang. Temporal gives a
    step that is left unfinished to the next worker.
    """
    tasks = [asyncio.ensure_future(until), *(asyncio.create_task(w.run()) for w in workers)]
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    try:
        await asyncio.wait_for(asyncio.gather(*(w.shutdown() for w in workers)), _SHUTDOWN_SECONDS)
    except TimeoutError:
        _log.warning("Temporal's worker did not shut down in time; going on without it")
    for task in ended:
        task.result()


def shared_worker(client: Client, ctx: Context) -> Worker:
    # Every run that has a slot may be in `settle` at once, and `admit` must still find room.
    activities = ctx.settings.host_slots + CONCURRENCY
    return Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[RunTask, PushLedger, BackUp, BuildEnvironment],
        # Temporal's checks for determinism would import the code again for each run. The replay
        # tests run under them instead.
        workflow_runner=UnsandboxedWorkflowRunner(),
        activities=[
            *Decisions(ctx).all(),
            *BuildDecisions(ctx).all(),
            BillingActivities(ctx).push_events,
        ],
        activity_executor=ThreadPoolExecutor(activities),
        interceptors=[ObservedSteps()],
        max_concurrent_activities=activities,
        max_cached_workflows=500,
        workflow_task_poller_behavior=_POLLERS,
        activity_task_poller_behavior=_POLLERS,
        # How long a workflow that a dead worker had cached waits for another.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
    )


def _host_worker(client: Client, host: Executor, installer: Installer) -> Worker:
    return Worker(
        client,
        task_queue=host_queue(host.id),
        activities=[
            *Sandboxed(host).all(),
            BuildSteps(installer).install,
            BackupActivities(host.ctx, host.id).back_up,
        ],
        interceptors=[ObservedSteps()],
        # A step that waited long for a free place would make the host look dead.
        max_concurrent_activities=4 * host.ctx.settings.host_slots,
        activity_task_poller_behavior=_POLLERS,
        max_heartbeat_throttle_interval=timedelta(seconds=3),
    )


async def _drain(host: Executor, heartbeat: HostHeartbeat, signals: asyncio.Queue[None]) -> None:
    """Accept no more runs, and wait for the active ones. The next worker adopts any that remain."""

    def busy() -> bool:
        with host.ctx.db.read() as tx:
            return runs.find(tx, status=Status.RUNNING, host_id=host.id) is not None

    _log.info("draining; a second signal ends the wait")
    heartbeat.draining = True
    deadline = time.monotonic() + host.ctx.settings.drain_timeout.total_seconds()
    with suppress(Unavailable):
        await asyncio.to_thread(heartbeat.beat)
        while signals.empty() and time.monotonic() < deadline and await asyncio.to_thread(busy):
            await asyncio.sleep(0.2)
