"""A tenant that has one of everything, for the tests that call every route."""

import sqlalchemy as sa

from midwatch.model.access import Role
from midwatch.records import backfills
from midwatch.records.schema import metadata
from midwatch.service.runs import gates
from midwatch.service.secrets import secret_store
from midwatch.service.tenants import accounts, api_keys
from midwatch.service.tenants.api_keys import INSTALLATION
from tests.support.simulator import Simulator
from tests.workspaces.driver import WorkspaceDriver


def create_sample_tenant(ctx, name):
    """Returns the tenant, and a value for each route parameter that names one of its resources.

    It has no channel, so that no route can send anything anywhere.
    """
    tenant, sim = accounts.create(ctx, INSTALLATION, name, "power"), Simulator(ctx)
    task, workspace, secret = f"{name}-task", f"{name}-files", f"{name.upper()}_TOKEN"
    sim.task(tenant, task, workspace=workspace)
    WorkspaceDriver(ctx, tenant, workspace).push({"notes.txt": f"What {name} wrote.".encode()})
    secret_store.put(ctx, INSTALLATION, name, secret, {"value": "x" * 20, "hosts": ["api.test"]})
    run = sim.ask(tenant, task)
    sim.work(run, 1)
    gate = gates.ask(ctx, sim[run].current, "request", "DELETE https://api.test/", "key").id
    with ctx.db.write(tenant.id) as tx:
        days = {"first": "2020-01-01", "last": "2020-01-01"}
        backfill = backfills.insert(tx, ctx.now(), tenant_id=tenant.id, task=task, actor="", **days)
    return tenant, {
        "backfill": backfill.id,
        **days,
        "tenant": name,
        "task": task,
        "workspace": workspace,
        "path": "notes.txt",
        "name": secret,
        "run": run,
        "run_id": run,
        "gate": gate,
        "digest": sim[run].digest,
        "key_id": api_keys.create(ctx, INSTALLATION, name, Role.DEVELOPER)["id"],
    }


def rows_of(ctx, tenant):
    """All that the database has of a tenant, by table."""
    with ctx.db.read() as tx:
        return {
            name: rows
            for name, table in metadata.tables.items()
            if "tenant_id" in table.c
            and (rows := tx.execute(sa.select(table).filter_by(tenant_id=tenant.id)).all())
        }
