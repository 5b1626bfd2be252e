"""An estimate of how fast the home grows, from what the last week has added."""

from datetime import timedelta

from midwatch.model.retention import (
    BUCKET_BYTES_PER_RUN,
    RECORD_BYTES_PER_RUN,
    Growth,
    growth_report,
)
from midwatch.records import logs, packs, retention, skills, tenants, triggers
from midwatch.service import disk
from midwatch.service.billing import tiers
from midwatch.service.context import Context
from midwatch.storage.packs import written_at

_PERIOD = timedelta(days=7)


def report(ctx: Context, *, bucket_in_home: bool) -> str:
    now = ctx.now()
    since, earliest = now - _PERIOD, now - timedelta(days=1)
    run_count = stored = events = 0
    with ctx.db.read() as tx:
        everyone = tenants.every(tx)
        for tenant in everyone:
            count, first = retention.ended_since(tx, tenant.id, since)
            run_count, earliest = run_count + count, min(earliest, first or now)
            stored += logs.bytes_since(tx, tenant.id, since)
            events += triggers.bytes_since(tx, tenant.id, since)
            for pack_id, size in packs.sizes(tx, tenant.id).items():
                stored += size if written_at(pack_id) >= since else 0
            for skill in skills.matching(tx, tenant_id=tenant.id):
                stored += (skill.size or 0) if skill.stored_at >= since else 0
    records = run_count * RECORD_BYTES_PER_RUN + events
    size = records if ctx.settings.records_url.startswith("sqlite") else 0
    if bucket_in_home:
        size += stored + run_count * BUCKET_BYTES_PER_RUN
    in_use = filter(None, (tiers.find(ctx, name) for name in {each.tier for each in everyone}))
    unlimited = sorted(t.name for t in in_use if None in (t.keep_runs, t.keep_versions))
    free = max(0, disk.room(ctx.settings))
    return growth_report(Growth(now - earliest, run_count, size), free, unlimited)
