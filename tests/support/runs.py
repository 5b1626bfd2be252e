"""Inspects a run directly in the database, Temporal and dockerd."""

import sqlalchemy as sa
from temporalio.service import RPCError, RPCStatusCode

from midwatch.model.runs.run import ACTIVE
from midwatch.records import attempts, runs
from midwatch.sandbox.engine import connect
from tests.support.waiting import eventually


def workflow(stack, record, action):
    """`action(handle)` on the run's workflow in Temporal."""
    return stack.ctx.temporal.call(
        lambda client: action(client.get_workflow_handle(record["workflow_id"])), timeout=60
    )


def has_workflow(stack, record):
    try:
        return bool(workflow(stack, record, lambda handle: handle.describe()))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return False


def printed(client, run, text):
    """Wait until the job has printed this."""
    eventually(lambda: text.encode() in client.runs.logs(run), timeout=90)


def attempts_of(stack, run):
    with stack.ctx.db.read() as tx:
        return attempts.of_run(tx, run)


def containers_of(stack, run):
    """What dockerd has of the run's sandboxes, running or not."""
    wanted = {row.sandbox_id for row in attempts_of(stack, run)}
    with connect(stack.settings) as docker:
        found = docker.containers(all=True)
    return [c for c in found if c["Labels"].get("midwatch.sandbox", "") in wanted]


def slots_taken(stack, tenant_id=None):
    held = sa.select(sa.func.count()).where(
        runs.runs.c.status.in_(ACTIVE), runs.runs.c.host_id.is_not(None)
    )
    with stack.ctx.db.read() as tx:
        return tx.execute(held.filter_by(tenant_id=tenant_id) if tenant_id else held).scalar()


def ledger_of(stack):
    """The ledger's events, as a billing system reads them."""
    events, page = [], {"next": None}
    while (page := stack.operator.client.usage.events(page["next"]))["events"]:
        events += page["events"]
    return events


def bills_of(stack, run):
    return [event for event in ledger_of(stack) if event["data"].get("run") == run]
