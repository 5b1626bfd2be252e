"""Starts and signals workflows. A run's `wake_at` is the outbox: it stays set until one is sent."""

import threading
from contextlib import suppress
from datetime import datetime

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.run import OPEN
from midwatch.model.runs.temporal_names import TASK_QUEUE, WAKE, WORKFLOW
from midwatch.records import runs, tenants
from midwatch.records.runs import Run
from midwatch.service.background import isolated
from midwatch.service.context import Context
from midwatch.service.temporal_client import search_attributes

_BATCH = 500
_TIMEOUT_SECONDS = 10
# The thread that is sending each signal, so that no other in this process sends it again.
_senders: dict[tuple[str, datetime], int] = {}


def start(ctx: Context, run_id: str) -> None:
    """Start a new run's workflow. Its `admit` clears `wake_at`, which saves a write here."""
    with ctx.db.read() as tx:
        run = runs.get(tx, run_id)
        tenant = tenants.get(tx, run.tenant_id).name
    ctx.temporal.call(lambda client: _start(client, tenant, run), _TIMEOUT_SECONDS)


def send(ctx: Context, run_id: str) -> None:
    """Signal the run's workflow, or start it if it has not arrived yet."""
    with ctx.db.read() as tx:
        run = runs.find(tx, id=run_id)
    if run is None or run.wake_at is None:
        return  # The run was deleted, or another thread already signalled it.
    signal, me = (run.id, run.wake_at), threading.get_ident()
    if _senders.setdefault(signal, me) != me:
        return
    try:
        with isolated(run_id=run.id):
            if run.workflow_run_id is not None:
                ctx.temporal.call(lambda client: _wake(client, run), _TIMEOUT_SECONDS)
            elif run.status in OPEN:
                start(ctx, run.id)
            with ctx.db.write(run.tenant_id) as tx:
                runs.clear_wake(tx, run)
    finally:
        del _senders[signal]


def send_pending(ctx: Context) -> None:
    """Periodic: send what a crash or an outage left unsent."""
    with ctx.db.read() as tx:
        pending = runs.due_to_wake(tx, ctx.now(), _BATCH)
    for run_id in pending:
        send(ctx, run_id)


async def _start(client: Client, tenant: str, run: Run) -> None:
    with suppress(WorkflowAlreadyStartedError):
        await client.start_workflow(
            WORKFLOW,
            {"tenant": tenant, "task": run.task, "params": run.params},
            id=run.workflow_id or run.id,
            task_queue=TASK_QUEUE,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            static_summary=f"`{run.task}` for `{tenant}`",
            search_attributes=search_attributes(tenant, run.task),
        )


async def _wake(client: Client, run: Run) -> None:
    # Signal the newest execution, not the bound one, so that a reset one learns that it is fenced.
    try:
        await client.get_workflow_handle(run.workflow_id or run.id).signal(WAKE)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
