import random
from collections import defaultdict
from decimal import Decimal

import pytest
import sqlalchemy as sa

from midwatch.model.billing.ledger import gib_seconds
from midwatch.model.billing.months import check_month
from midwatch.model.billing.usage import Quantities
from midwatch.model.errors import Invalid, OverLimit
from midwatch.model.units import MiB
from midwatch.records import runs
from midwatch.records.ledger import ledger
from midwatch.service.billing import feed, quota, usage
from midwatch.service.tenants import accounts
from tests.billing.entries import admit, finished, settle
from tests.support.postgres import on_both_databases


def summary(ctx, operator, month=None, tenant="acme"):
    rows = usage.rows(ctx, operator, tenant, month)
    return [(row["tier"], row["runs"], row["runs_limit"], row["final"]) for row in rows]


def test_memory_time_is_exact_for_any_whole_number_of_mebibytes():
    assert gib_seconds(512 * MiB, 4213) == Decimal("2.1065")
    assert gib_seconds(MiB, 1) == Decimal("0.0000009765625")


@on_both_databases
def test_usage_is_the_sum_of_the_events_by_month_day_and_task(ctx, operator, clock):
    rng = random.Random(8)
    owners = [accounts.create(ctx, operator, name, "large") for name in ("acme", "bolt")]
    for when in ("01-30T23:59", "01-31T00:00", "01-31T23:59", "02-01T00:00"):
        clock.set(f"2025-{when}")
        accounts.set_tier(ctx, operator, "acme", rng.choice(["large", "power"]))
        for _ in range(10):
            run = admit(ctx, rng.choice(owners), rng.choice("abc"), memory=333 * MiB)
            counts = ("sandbox_ms", "egress_bytes", "input_tokens", "output_tokens")
            costs = ("model_cost", "shared_model_cost")
            settle(
                ctx,
                run,
                **{name: rng.randrange(10**10) for name in counts},
                # Two of these would overflow a sum in SQL, and one has more digits than a float.
                **{name: Decimal(rng.randrange(9 * 10**18)).scaleb(-12) for name in costs},
            )
    events = feed.events(ctx, operator)["events"]
    assert len(events) == 40

    for by in ("month", "day", "task"):
        expected = defaultdict(lambda: defaultdict(Decimal))
        for event in (event for event in events if event["time"].startswith("2025-01")):
            data = event["data"] | {"month": event["time"][:7], "day": event["time"][:10]}
            for name in Quantities.__annotations__:
                expected[event["subject"], data["tier"], data[by]][name] += Decimal(data[name])
        assert expected == {
            (row["tenant"], row["tier"], row[by]): {
                name: Decimal(row[name]) for name in Quantities.__annotations__
            }
            for row in usage.rows(ctx, operator, None, "2025-01", by)
        }


@on_both_databases
def test_the_database_refuses_to_change_the_ledger(ctx, acme):
    finished(ctx, acme)
    for change in (sa.update(ledger).values(tier="free"), sa.delete(ledger)):
        with pytest.raises(sa.exc.IntegrityError, match="append-only"), ctx.db.write("x") as tx:
            tx.execute(change)


@on_both_databases
def test_a_month_is_final_once_its_last_run_has_settled(ctx, operator, acme, clock, tiers_file):
    finished(ctx, acme)
    clock.set("2025-01-31T23:59:58")
    late = admit(ctx, acme)
    assert summary(ctx, operator) == [("small", 1, 5, False)]

    clock.set("2025-02-01T00:00:05")
    assert summary(ctx, operator, "2025-01") == [("small", 1, 5, False)]
    settle(ctx, late)
    assert summary(ctx, operator, "2025-01") == [("small", 2, 5, True)]
    assert summary(ctx, operator) == [("small", 0, 5, False)]
    january = usage.rows(ctx, operator, None, "2025-01")

    # January stays the same after a slow clock, a repeated settlement and the operator's changes.
    behind = settle(ctx, admit(ctx, acme, now=late.admitted_at))
    assert f"{behind.admitted_at:%F %T}" == "2025-02-01 00:00:00"
    settle(ctx, late)
    tiers_file.write_text("[small]\nruns_per_month = 7\n[large]\n")
    accounts.set_billing_id(ctx, operator, "acme", "cus_other")
    accounts.set_tier(ctx, operator, "acme", "large")
    assert usage.rows(ctx, operator, None, "2025-01") == january
    assert summary(ctx, operator) == [("large", 0, None, False), ("small", 1, 7, False)]


def test_usage_keeps_the_tier_that_each_run_had(ctx, operator, acme):
    accounts.set_tier(ctx, operator, "acme", "large")
    assert summary(ctx, operator) == [("large", 0, 500, False)]
    under_way = admit(ctx, acme)
    accounts.set_tier(ctx, operator, "acme", "small")
    settle(ctx, under_way)
    for _ in range(4):
        finished(ctx, acme)
    assert summary(ctx, operator) == [("large", 1, 500, False), ("small", 4, 5, False)]
    with pytest.raises(OverLimit, match="runs_per_month of 5 is used up; it resets on 2025-02-01"):
        admit(ctx, acme)


@on_both_databases
def test_spend_on_shared_keys_counts_while_a_run_is_live(ctx, operator, acme, tiers_file):
    def left(month):
        with ctx.db.read() as tx:
            return quota.shared_spend_left(ctx, tx, acme.id, month)

    assert left("2025-01") is None
    tiers_file.write_text("[small]\nshared_spend_per_month = 1\n")
    finished(ctx, acme, shared_model_cost=Decimal("0.1"), model_cost=Decimal(5))
    live = admit(ctx, acme)
    with ctx.db.write(acme.id) as tx:
        runs.add(tx, live.id, shared_model_cost=Decimal("0.2"))
    assert left("2025-01") == Decimal("0.7")
    settle(ctx, live)
    assert (left("2025-01"), left("2025-02")) == (Decimal("0.7"), 1)


@on_both_databases
def test_pages_of_usage_join_up(ctx, operator, clock):
    for name in ("b", "a-1", "A", "a"):
        tenant = accounts.create(ctx, operator, name, "large")
        for task in ("x", "Y", "x.1"):
            finished(ctx, tenant, task)
    for scope, count in ((None, 12), ("a", 3)):
        page = usage.page(ctx, operator, scope, by="task", limit=2)
        rows = page["items"]
        while page["next"]:
            page = usage.page(ctx, operator, scope, by="task", after=page["next"], limit=2)
            rows += page["items"]
        assert rows == usage.rows(ctx, operator, scope, by="task")
        assert len({(row["tenant"], row["task"]) for row in rows}) == count


@pytest.mark.parametrize("month", ["2025-13", "2025-1", "January", "2025-01-01", "", "9999-12"])
def test_what_is_not_a_month_is_refused(month):
    with pytest.raises(Invalid, match="write it like 2027-01"):
        check_month(month)
