from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import sqlalchemy as sa

from midwatch.model.errors import OverLimit
from midwatch.model.runs.run import Reason, Status
from midwatch.records import runs
from midwatch.service.billing import feed, usage
from midwatch.service.context import open_site
from midwatch.service.runs import gates, settlement
from midwatch.service.tenants import accounts, suspension
from tests.billing.entries import on_both_databases
from tests.support.simulator import BROKEN, FAILED, LOST, SUCCEEDED, Floor


@pytest.fixture
def floor(temporal, site, acme):
    floor = Floor(site)
    floor.task(acme)
    return floor


@on_both_databases
def test_of_twenty_at_once_through_two_workers_only_the_three_that_are_left_run(site, acme, floor):
    for _ in range(2):
        floor.finish(floor.ask(acme))
    with open_site(site.settings) as other, ThreadPoolExecutor(20) as pool:
        other.now = site.now
        asked = list(pool.map(lambda worker: floor.ask(acme, site=worker), [site, other] * 10))

    assert len(floor.running()) == 3
    refused = [floor[run] for run in asked if floor[run].status is Status.REFUSED]
    assert len(refused) == 17
    for run in refused:
        assert run.reason is Reason.QUOTA
        assert "runs_per_month of 5 is used up; it resets on 2025-02-01" in run.message
    for run in floor.running():
        floor.finish(run)
    assert floor.billed(acme) == (5, "5.000")

    site.now.set("2025-02-01T00:00")
    assert floor[floor.ask(acme)].admitted_at == site.now()


@on_both_databases
def test_a_run_counts_once_with_each_billable_attempt_once_whatever_is_repeated(site, acme, floor):
    floor.task(acme, retries=1)
    run = floor.ask(acme)
    floor.ask_again(acme, run, knows_its_id=False)
    for seconds, outcome in ((1.25, FAILED), (100, LOST), (2.5, SUCCEEDED)):
        floor.ask_again(acme, run)
        floor.ask_again(acme, run)
        floor.work(run, seconds)
        attempt = floor[run].current
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(settlement.settle, [site] * 2, [attempt] * 2, [outcome] * 2))
        floor.pass_time(5)
    assert (floor[run].status, floor[run].attempt) == (Status.SUCCEEDED, 3)
    assert floor.billed(acme) == (1, "3.750")


@on_both_databases
def test_only_time_in_which_the_job_could_work_is_billed(site, operator, acme, floor, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 1\n")
    first, second = floor.ask(acme), floor.ask(acme)
    floor.finish(first, 60)  # Time in the queue, for the second.
    floor.settle(second, BROKEN)
    floor.ask_again(acme, second)
    floor.pass_time(7)  # Provisioning and syncing in.
    floor.work(second, 2)
    floor.order("pause", acme, second)
    floor.pass_time(3600)
    floor.order("resume", acme, second)
    gate = gates.ask(site, floor[second].current, "request", "DELETE https://api.test/", "key")
    floor.pass_time(3600)
    gates.decide(site, operator, "acme", gate.id, allow=True)
    floor.finish(second, 1)
    assert floor.billed(acme) == (2, "63.000")


@on_both_databases
def test_a_run_that_the_platform_lost_gives_back_its_place_but_not_its_spend(
    site, operator, acme, floor, tiers_file
):
    tiers_file.write_text("[small]\nruns_per_month = 1\n")
    floor.task(acme, at_most_once=True)
    floor.finish(floor.ask(acme), 30, LOST)
    assert feed.events(site, operator)["events"] == []

    spender = floor.ask(acme)
    with site.db.write(acme.id) as tx:
        runs.add(tx, spender, shared_model_cost=Decimal("0.4"))
    floor.finish(spender, 30, LOST)
    assert floor.billed(acme) == (0, "0.000")
    assert usage.rows(site, operator, "acme")[0]["shared_model_cost_usd"] == "0.4"
    assert floor[floor.ask(acme)].status is Status.RUNNING


@on_both_databases
def test_a_run_across_midnight_counts_in_the_month_that_admitted_it(acme, floor, clock):
    clock.set("2025-01-31T23:59:58")
    floor.pass_time(0)
    floor.finish(floor.ask(acme), 10)
    assert floor.billed(acme, "2025-01") == (1, "10.000")
    assert floor.billed(acme, "2025-02") == (0, "0.000")


@on_both_databases
def test_a_cancelled_run_frees_its_slot_and_counts_only_if_it_had_started(acme, floor, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 1\nruns_per_month = 3\n")
    running, waiting, third = (floor.ask(acme) for _ in range(3))
    floor.order("cancel", acme, waiting)
    assert floor[waiting].status is Status.CANCELLED
    assert floor[floor.ask(acme)].status is Status.QUEUED

    floor.work(running, 4)
    floor.order("cancel", acme, running)
    floor.settle(running, FAILED)
    assert floor[running].status is Status.CANCELLED
    assert floor.running() == [third]
    assert floor.billed(acme) == (1, "4.000")


@on_both_databases
def test_runs_over_the_concurrency_limit_start_in_order_of_arrival(acme, floor, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 2\n")
    asked = [floor.ask(acme) for _ in range(7)]
    while asked:
        assert floor.running() == asked[:2]
        floor.finish(asked.pop(0))


@on_both_databases
@pytest.mark.parametrize("slots", [1, 3])
def test_a_thousand_waiting_runs_delay_another_tenant_by_one_free_slot(
    site, operator, floor, slots
):
    busy, quiet = (accounts.create(site, operator, name, "power") for name in ("busy", "quiet"))
    floor.slots = slots
    floor.pass_time(0)
    floor.task(busy)
    floor.task(quiet)
    *_, waiting = (floor.ask(busy) for _ in range(slots + 1))
    row = vars(floor[waiting])
    with site.db.write(busy.id) as tx:
        copies = [row | {"id": f"copy{n}", "workflow_id": f"copy{n}"} for n in range(999)]
        tx.execute(sa.insert(runs.runs), copies)

    floor.pass_time(60)
    single = floor.ask(quiet)
    assert floor[single].status is Status.QUEUED
    floor.finish(floor.running()[0])
    assert floor[single].status is Status.RUNNING


def test_a_task_over_its_tier_is_refused_at_apply_and_after_a_downgrade(
    site, operator, acme, floor, tiers_file
):
    tiers_file.write_text('[small]\nmax_timeout = "10m"\nmax_memory = "1GiB"\n[large]\n')
    with pytest.raises(OverLimit, match="small tier's max_timeout of 10m"):
        floor.task(acme, timeout="11m")
    with pytest.raises(OverLimit, match="small tier's max_memory of 1GiB"):
        floor.task(acme, memory="2GiB")

    accounts.set_tier(site, operator, "acme", "large")
    floor.task(acme, memory="2GiB")
    under_way = floor.ask(acme)
    accounts.set_tier(site, operator, "acme", "small")
    refused = floor[floor.ask(acme)]
    assert (refused.status, refused.reason) == (Status.REFUSED, Reason.TIER)
    assert "max_memory of 1GiB" in refused.message
    floor.finish(under_way, 2)
    rows = usage.rows(site, operator, "acme")
    assert {row["tier"]: row["gib_seconds"] for row in rows} == {"large": "4", "small": "0"}


def test_a_suspended_tenant_runs_nothing_until_it_is_resumed(site, operator, acme, floor):
    live = floor.ask(acme)
    floor.work(live, 3)
    suspension.suspend(site, operator, "acme")
    floor.settle(live)
    assert floor[live].status is Status.CANCELLED
    refused = floor[floor.ask(acme)]
    assert refused.status is Status.REFUSED
    assert "midwatch tenant resume acme" in refused.message

    suspension.resume(site, operator, "acme")
    floor.finish(floor.ask(acme))
    assert floor.billed(acme) == (2, "4.000")
