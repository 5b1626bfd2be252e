from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import sqlalchemy as sa

from midwatch.model.errors import OverLimit
from midwatch.model.runs.run import Reason, Status
from midwatch.records import runs
from midwatch.service.billing import feed, usage
from midwatch.service.context import open_context
from midwatch.service.runs import gates, settlement
from midwatch.service.tenants import accounts, suspension
from tests.support.postgres import on_both_databases
from tests.support.simulator import BROKEN, FAILED, LOST, SUCCEEDED, Simulator


@pytest.fixture
def sim(temporal, ctx, acme):
    sim = Simulator(ctx)
    sim.task(acme)
    return sim


@on_both_databases
def test_of_twenty_at_once_through_two_workers_only_the_three_that_are_left_run(ctx, acme, sim):
    for _ in range(2):
        sim.finish(sim.ask(acme))
    with open_context(ctx.settings) as other, ThreadPoolExecutor(20) as pool:
        other.now = ctx.now
        asked = list(pool.map(lambda worker: sim.ask(acme, ctx=worker), [ctx, other] * 10))

    assert len(sim.running()) == 3
    refused = [sim[run] for run in asked if sim[run].status is Status.REFUSED]
    assert len(refused) == 17
    for run in refused:
        assert run.reason is Reason.QUOTA
        assert "runs_per_month of 5 is used up; it resets on 2025-02-01" in run.message
    for run in sim.running():
        sim.finish(run)
    assert sim.billed(acme) == (5, "5.000")

    ctx.now.set("2025-02-01T00:00")
    assert sim[sim.ask(acme)].admitted_at == ctx.now()


@on_both_databases
def test_a_run_counts_once_with_each_billable_attempt_once_whatever_is_repeated(ctx, acme, sim):
    sim.task(acme, retries=1)
    run = sim.ask(acme)
    sim.ask_again(acme, run, knows_its_id=False)
    for seconds, outcome in ((1.25, FAILED), (100, LOST), (2.5, SUCCEEDED)):
        sim.ask_again(acme, run)
        sim.ask_again(acme, run)
        sim.work(run, seconds)
        attempt = sim[run].current
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(settlement.settle, [ctx] * 2, [attempt] * 2, [outcome] * 2))
        sim.pass_time(5)
    assert (sim[run].status, sim[run].attempt) == (Status.SUCCEEDED, 3)
    assert sim.billed(acme) == (1, "3.750")


@on_both_databases
def test_only_time_in_which_the_job_could_work_is_billed(ctx, operator, acme, sim, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 1\n")
    first, second = sim.ask(acme), sim.ask(acme)
    sim.finish(first, 60)  # Time in the queue, for the second.
    sim.settle(second, BROKEN)
    sim.ask_again(acme, second)
    sim.pass_time(7)  # Provisioning and syncing in.
    sim.work(second, 2)
    sim.control("pause", acme, second)
    sim.pass_time(3600)
    sim.control("resume", acme, second)
    gate = gates.ask(ctx, sim[second].current, "request", "DELETE https://api.test/", "key")
    sim.pass_time(3600)
    gates.decide(ctx, operator, "acme", gate.id, allow=True)
    sim.finish(second, 1)
    assert sim.billed(acme) == (2, "63.000")


@on_both_databases
def test_a_run_that_the_platform_lost_releases_its_quota_but_not_its_spend(
    ctx, operator, acme, sim, tiers_file
):
    tiers_file.write_text("[small]\nruns_per_month = 1\n")
    sim.task(acme, at_most_once=True)
    sim.finish(sim.ask(acme), 30, LOST)
    assert feed.events(ctx, operator)["events"] == []

    spender = sim.ask(acme)
    with ctx.db.write(acme.id) as tx:
        runs.add(tx, spender, shared_model_cost=Decimal("0.4"))
    sim.finish(spender, 30, LOST)
    assert sim.billed(acme) == (0, "0.000")
    assert usage.rows(ctx, operator, "acme")[0]["shared_model_cost_usd"] == "0.4"
    assert sim[sim.ask(acme)].status is Status.RUNNING


@on_both_databases
def test_a_run_across_midnight_counts_in_the_month_that_admitted_it(acme, sim, clock):
    clock.set("2025-01-31T23:59:58")
    sim.pass_time(0)
    sim.finish(sim.ask(acme), 10)
    assert sim.billed(acme, "2025-01") == (1, "10.000")
    assert sim.billed(acme, "2025-02") == (0, "0.000")


@on_both_databases
def test_a_cancelled_run_frees_its_slot_and_counts_only_if_it_had_started(acme, sim, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 1\nruns_per_month = 3\n")
    running, waiting, third = (sim.ask(acme) for _ in range(3))
    sim.control("cancel", acme, waiting)
    assert sim[waiting].status is Status.CANCELLED
    assert sim[sim.ask(acme)].status is Status.QUEUED

    sim.work(running, 4)
    sim.control("cancel", acme, running)
    sim.settle(running, FAILED)
    assert sim[running].status is Status.CANCELLED
    assert sim.running() == [third]
    assert sim.billed(acme) == (1, "4.000")


@on_both_databases
def test_runs_over_the_concurrency_limit_start_in_order_of_arrival(acme, sim, tiers_file):
    tiers_file.write_text("[small]\nconcurrent_runs = 2\n")
    asked = [sim.ask(acme) for _ in range(7)]
    while asked:
        assert sim.running() == asked[:2]
        sim.finish(asked.pop(0))


@on_both_databases
@pytest.mark.parametrize("slots", [1, 3])
def test_a_thousand_waiting_runs_delay_another_tenant_by_one_free_slot(ctx, operator, sim, slots):
    busy, quiet = (accounts.create(ctx, operator, name, "power") for name in ("busy", "quiet"))
    sim.slots = slots
    sim.pass_time(0)
    sim.task(busy)
    sim.task(quiet)
    *_, waiting = (sim.ask(busy) for _ in range(slots + 1))
    row = vars(sim[waiting])
    with ctx.db.write(busy.id) as tx:
        copies = [row | {"id": f"copy{n}", "workflow_id": f"copy{n}"} for n in range(999)]
        tx.execute(sa.insert(runs.runs), copies)

    sim.pass_time(60)
    single = sim.ask(quiet)
    assert sim[single].status is Status.QUEUED
    sim.finish(sim.running()[0])
    assert sim[single].status is Status.RUNNING


def test_a_task_over_its_tier_is_refused_at_apply_and_after_a_downgrade(
    ctx, operator, acme, sim, tiers_file
):
    tiers_file.write_text('[small]\nmax_timeout = "10m"\nmax_memory = "1GiB"\n[large]\n')
    with pytest.raises(OverLimit, match="small tier's max_timeout of 10m"):
        sim.task(acme, timeout="11m")
    with pytest.raises(OverLimit, match="small tier's max_memory of 1GiB"):
        sim.task(acme, memory="2GiB")

    accounts.set_tier(ctx, operator, "acme", "large")
    sim.task(acme, memory="2GiB")
    under_way = sim.ask(acme)
    accounts.set_tier(ctx, operator, "acme", "small")
    refused = sim[sim.ask(acme)]
    assert (refused.status, refused.reason) == (Status.REFUSED, Reason.TIER)
    assert "max_memory of 1GiB" in refused.message
    sim.finish(under_way, 2)
    rows = usage.rows(ctx, operator, "acme")
    assert {row["tier"]: row["gib_seconds"] for row in rows} == {"large": "4", "small": "0"}


def test_a_suspended_tenant_runs_nothing_until_it_is_resumed(ctx, operator, acme, sim):
    live = sim.ask(acme)
    sim.work(live, 3)
    suspension.suspend(ctx, operator, "acme")
    sim.settle(live)
    assert sim[live].status is Status.CANCELLED
    refused = sim[sim.ask(acme)]
    assert refused.status is Status.REFUSED
    assert "midwatch tenant resume acme" in refused.message

    suspension.resume(ctx, operator, "acme")
    sim.finish(sim.ask(acme))
    assert sim.billed(acme) == (2, "4.000")
