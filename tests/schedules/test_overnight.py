from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from midwatch.cli.overnight import report
from midwatch.model.reports.overnight import yesterday_evening
from midwatch.model.runs.run import no_files
from midwatch.records import run_stats, runs
from midwatch.service.reports import overnight
from midwatch.service.tenants import accounts

HOUR = timedelta(hours=1)


def test_the_night_is_summed_up_by_task_with_its_trouble_first(ctx, operator, tenant, monkeypatch):
    monkeypatch.setattr(run_stats, "_BATCH", 2)
    monkeypatch.setattr(overnight, "MAX_LISTED", 3)
    now, other = ctx.now(), accounts.create(ctx, operator, "other", "free")
    wrote = no_files() | {"added": 2, "deleted": 1}

    def add(task, status, hours_ago, owner=tenant, **columns):
        time = now - hours_ago * HOUR
        given = {"tenant_id": owner.id, "queued_at": time, "finished_at": time} | columns
        with ctx.db.write(owner.id) as tx:
            fixed = {"workspace": "default", "trigger": "schedule", "actor": "test"}
            return runs.insert(tx, task=task, status=status, **fixed, **given).id

    add("sync", "failed", 30)
    add("sync", "failed", 1, owner=other)
    add("sync", "queued", 1, finished_at=None, scheduled_for=now + HOUR)
    add("sync", "succeeded", 11, finished_at=now, version=4, files=wrote, sandbox_ms=1500)
    add("sync", "skipped", 6, reason="overlap")
    add("sync", "skipped", 5, reason="missed")
    failed = add("sync", "failed", 4, reason="timeout", files=wrote, model_cost=Decimal("0.1"))
    denied = add("agent", "succeeded", 3, egress_denied=3, model_cost=Decimal("0.2"))
    add("agent", "skipped", 2.6, reason="missed")
    missed = add("agent", "skipped", 2.5, reason="missed")
    gated = add("agent", "waiting", 2, finished_at=None)

    night = overnight.overnight(ctx, operator, tenant.name, now - 10 * HOUR)
    total = night["total"]
    assert total["statuses"] == {"succeeded": 2, "skipped": 4, "failed": 1, "waiting": 1}
    assert (total["files_added"], total["model_cost_usd"]) == (2, "0.3")
    assert [run["id"] for run in night["trouble"] + night["held"]] == [
        missed,
        denied,
        failed,
        gated,
    ]
    lines = [" ".join(line.split()) for line in report(night)]
    assert lines[2:4] == ["Waiting for you", "agent is at a gate: midwatch gates"]
    assert lines[0].startswith("One thing waits for you. Since ")
    assert [(p["task"], p["run"]["reason"], p["count"]) for p in night["problems"]] == [
        ("sync", "timeout", 1),
        ("agent", "missed", 2),
        ("sync", "missed", 1),
    ]
    assert "and 2 more; `midwatch runs` lists them" in lines
    assert lines[-3:] == [
        "agent 1 waiting, 1 succeeded, 2 skipped waiting - 3 requests 0.0s $0.2",
        "sync 1 succeeded, 1 failed, 2 skipped failed +2 ~0 -1 - 1.5s $0.1",
        "total 8 +2 ~0 -1 3 requests 1.5s $0.3",
    ]


def test_yesterday_evening_is_by_the_local_clock_even_if_that_changed_in_the_night():
    morning = datetime(2027, 3, 28, 8, tzinfo=ZoneInfo("Europe/Berlin"))
    assert yesterday_evening(morning).isoformat() == "2027-03-27T18:00:00+01:00"
