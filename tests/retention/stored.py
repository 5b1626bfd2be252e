"""Puts logs and skills into storage, and counts what is there."""

import os

import sqlalchemy as sa

from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec
from midwatch.records.schema import metadata
from midwatch.service import logs
from midwatch.service.tasks import revisions
from midwatch.service.tenants.api_keys import INSTALLATION

DAY = 86_400


def run_printing(sim, tenant, output, task="report"):
    run = sim.ask(tenant, task)
    writer = logs.LogWriter(sim.ctx, sim[run].current)
    writer.write(logs.STDOUT, output, len(output))
    writer.finish()
    sim.finish(run)
    return run


def new_skill(size):
    return [SkillFile("data", os.urandom(size), False)]


def apply_skill(ctx, tenant, files, *, approve=False):
    draft = revisions.TaskDraft(TaskSpec(command="true"), files)
    (view,) = revisions.apply(ctx, INSTALLATION, tenant.name, {"report": draft})
    if approve:
        revisions.approve(ctx, INSTALLATION, tenant.name, "report", view["digest"])
    return view["digest"]


def objects(ctx, tenant, kind):
    return list(ctx.bucket.list(f"tenants/{tenant.id}/{kind}/"))


def rows(ctx, table):
    with ctx.db.read() as tx:
        return tx.scalar(sa.select(sa.func.count()).select_from(metadata.tables[table]))


def column(ctx, table, name):
    with ctx.db.read() as tx:
        return set(tx.scalars(sa.select(metadata.tables[table].c[name])))
