"""Showing a task's newest revision to the person who may approve it."""

from midwatch.model.access import Caller, Right
from midwatch.model.review import comparison
from midwatch.model.review.types import Review
from midwatch.model.units import format_time
from midwatch.records import tasks
from midwatch.service import access
from midwatch.service.context import Context
from midwatch.service.workspaces import skills


def review(ctx: Context, caller: Caller, tenant_name: str, name: str) -> Review:
    tenant = access.tenant(ctx, caller, tenant_name, Right.READ)
    with ctx.db.read() as tx:
        task = tasks.named(tx, tenant.id, name)
        digests = dict.fromkeys(filter(None, (task.digest, task.approved_digest)))
        revisions = [tasks.revision(tx, tenant.id, digest) for digest in digests]
    new, *earlier = (
        comparison.Contents(revision.spec, skills.load(ctx, tenant.id, revision.skill))
        for revision in revisions
    )
    old = next(iter(earlier), None)
    return {
        "task": task.name,
        "digest": task.digest,
        "approved_digest": task.approved_digest,
        "approved_by": task.approved_by,
        "approved_at": format_time(task.approved_at) if task.approved_at else None,
        "description": comparison.description(new),
        "sources": comparison.sources(new, old),
        "permissions": comparison.granted(new, old),
        "flags": comparison.red_flags(new),
    }
