"""Telling Temporal what SQL has decided: starting a run's workflow, or waking it.

The transaction that decides also sets the run's `wake_at`, which is cleared once Temporal has been
told. So a crash in between only delays the word until the reaper's next pass.
"""

import threading
from contextlib import suppress
from datetime import datetime

import sqlalchemy as sa
import structlog
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.errors import NotFound, Unavailable
from midwatch.model.runs.run import OPEN
from midwatch.model.runs.temporal_names import TASK_QUEUE, WAKE, WORKFLOW
from midwatch.records import runs, tenants
from midwatch.records.runs import Run
from midwatch.service.context import Context
from midwatch.service.temporal_client import search_attributes

_log = structlog.get_logger()

_BATCH = 500
# Every thread that frees a slot or asks for one comes here, and each word needs only one of them.
_senders: dict[tuple[str, datetime | None], int] = {}


def launch(ctx: Context, run: Run) -> None:
    """Start the workflow of a run that `enqueue` wrote. Its `admit` clears `wake_at`."""
    with ctx.db.read() as tx:
        tenant = tenants.get(tx, run.tenant_id).name
    try:
        ctx.temporal.call(lambda client: _start(client, tenant, run), timeout=10)
    except (Unavailable, RPCError) as error:
        _log.warning("launch left to the reaper", run_id=run.id, error=str(error))


def send_owed(ctx: Context, *only: sa.ColumnElement[bool]) -> None:
    with ctx.db.read() as tx:
        owed = runs.where(tx, runs.runs.c.wake_at <= ctx.now(), *only, limit=_BATCH)
    for run in owed:
        word, me = (run.id, run.wake_at), threading.get_ident()
        if _senders.setdefault(word, me) != me:
            continue
        try:
            _send(ctx, run.id)
        except (RPCError, NotFound) as error:  # One run's trouble must not hold up the others.
            _log.warning("Temporal refused word of a run", run_id=run.id, error=str(error))
        except Unavailable as error:
            _log.warning("signals left to the reaper", error=str(error))
            return
        finally:
            del _senders[word]


def _send(ctx: Context, run_id: str) -> None:
    with ctx.db.read() as tx:
        run = runs.find(tx, id=run_id)
    if run is None or run.wake_at is None:
        return  # Removed with its tenant, or sent, while the runs before it were.
    if run.workflow_run_id is not None:
        ctx.temporal.call(lambda client: _wake(client, run), timeout=10)
    elif run.status in OPEN:
        with ctx.db.read() as tx:
            tenant = tenants.get(tx, run.tenant_id).name
        ctx.temporal.call(lambda client: _start(client, tenant, run), timeout=10)
    with ctx.db.write(run.tenant_id) as tx:
        unchanged = (runs.runs.c.id == run.id, runs.runs.c.wake_at == run.wake_at)
        tx.execute(sa.update(runs.runs).where(*unchanged).values(wake_at=None))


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
    # To the newest execution, not the bound one: one that was reset must learn that it is fenced.
    try:
        await client.get_workflow_handle(run.workflow_id or run.id).signal(WAKE)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
