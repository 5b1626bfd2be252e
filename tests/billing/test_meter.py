import os
from decimal import Decimal

import pytest

from midwatch.model.errors import OverLimit
from midwatch.records import notifications
from midwatch.service.billing import feed, storage_meter, usage
from midwatch.service.tenants import accounts
from tests.billing.entries import admit, finished, settle
from tests.support.postgres import on_both_databases
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture
def warnings(ctx, acme):
    """Returns the notifications that were queued for the tenant since the last call."""
    with ctx.db.write(acme.id) as tx:
        notifications.put_channel(tx, acme.id, "ops", "test", b"")

    def warnings():
        with ctx.db.write(acme.id) as tx:
            queued = notifications.where(tx)
            for warning in queued:
                notifications.remove(tx, warning.id)
        return [f"{warning.title}. {warning.body}" for warning in queued]

    return warnings


@on_both_databases
def test_storage_is_entered_once_a_day_and_a_month_shows_its_peak(ctx, operator, acme, clock):
    storage_meter.read_storage(ctx)
    readings = {}
    for day in ("01-30", "01-31", "02-01"):
        clock.set(f"2025-{day}T00:01")
        WorkspaceDriver(ctx, acme).push({day: os.urandom(10_000)})
        readings[f"2025-{day}"] = storage_meter.allowance(ctx, operator, "acme")["storage_bytes"]
        storage_meter.read_storage(ctx)
        storage_meter.read_storage(ctx)

    events = feed.events(ctx, operator)["events"]
    assert [event["type"] for event in events] == ["midwatch.storage"] * 3
    assert {e["time"][:10]: e["data"]["peak_storage_bytes"] for e in events} == readings
    (january,) = usage.rows(ctx, operator, "acme", "2025-01")
    assert 20_000 < january["peak_storage_bytes"] == readings["2025-01-31"]
    assert (january["runs"], january["final"]) == (0, True)


def test_a_tenant_is_warned_once_at_80_and_once_at_100_percent_of_its_runs(
    ctx, operator, acme, clock, warnings, tiers_file
):
    for _ in range(3):
        finished(ctx, acme)
    assert warnings() == []
    settle(
        ctx, admit(ctx, acme), started_at=None
    )  # Its quota is released, so 80% is reached twice.
    finished(ctx, acme)
    assert warnings() == [
        "acme has used 80% of this month's runs. That is 4 of the 5 that the small tier allows. "
        "Beyond that, runs are refused until 2025-02-01 (UTC). The operator can raise the tier."
    ]
    finished(ctx, acme)
    assert ["100%" in warning for warning in warnings()] == [True]

    tiers_file.write_text("[small]\nruns_per_month = 5\n[large]\nruns_per_month = 6\n")
    accounts.set_tier(ctx, operator, "acme", "large")
    finished(ctx, acme)
    assert ["6 of the 6" in warning for warning in warnings()] == [True]
    clock.set("2025-02-01T00:00")
    for _ in range(6):
        finished(ctx, acme)
    assert len(warnings()) == 2


def test_a_tenant_is_warned_when_shared_spend_or_storage_is_near_its_limit(
    ctx, acme, warnings, tiers_file
):
    tiers_file.write_text('[small]\nshared_spend_per_month = 1\nstorage = "100KiB"\n')
    for dollars in ("0.79", "0.01", "0.01"):
        finished(ctx, acme, shared_model_cost=Decimal(dollars))
    assert ["$0.8 of the $1" in warning for warning in warnings()] == [True]

    driver = WorkspaceDriver(ctx, acme)
    for name, size, expected in (("a", 1000, []), ("b", 85_000, [True]), ("c", 10, [])):
        driver.push({name: os.urandom(size)})
        storage_meter.read_storage(ctx)
        assert ["80% of its storage" in warning for warning in warnings()] == expected
    with pytest.raises(OverLimit, match="100"):
        driver.push({"d": os.urandom(30_000)})
