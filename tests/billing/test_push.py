from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from temporalio.worker import Worker
from typer.testing import CliRunner

from midwatch.activities.billing import BillingActivities
from midwatch.cli.main import app
from midwatch.model.billing.export import parse_retry_after
from midwatch.model.errors import Invalid
from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.service.billing import export, export_http, feed
from midwatch.service.tenants import accounts
from midwatch.stack.ports import free_port
from midwatch.workflows.billing import PushLedger
from tests.billing.entries import finished
from tests.billing.receivers import HANG_UP, KEY, OpenMeter, Stripe, listening
from tests.support.postgres import on_both_databases

RUNS = ("cus_acme", "midwatch_runs")


def configure(ctx, **values):
    ctx.settings = type(ctx.settings)(**dict(ctx.settings) | values)


@pytest.fixture
def stripe(ctx, clock, monkeypatch):
    monkeypatch.setattr(export_http, "_looked_up", set())
    with listening(Stripe()) as stripe:
        stripe.now = clock
        configure(ctx, billing_format="stripe", billing_url=stripe.url, billing_key=KEY)
        yield stripe


@pytest.fixture
def openmeter(ctx):
    with listening(OpenMeter()) as openmeter:
        configure(ctx, billing_url=openmeter.url, billing_key=KEY)
        yield openmeter


def push_all(ctx):
    assert any(not export.push_batch(ctx).more for _ in range(20))


def test_the_workflow_retries_after_faults_and_stripe_counts_each_run_once(
    temporal, ctx, operator, acme, stripe
):
    meters = ("runs", "sandbox_milliseconds", "mib_milliseconds", "shared_model_microdollars")
    configure(ctx, billing_meters=meters)
    unbilled = accounts.create(ctx, operator, "free-rider", "small")
    for tenant in (acme, acme, acme, unbilled):
        finished(ctx, tenant, sandbox_ms=4213, shared_model_cost=Decimal("0.0012345"))
    stripe.faults = [None, 503, HANG_UP, None, None, 429]

    async def work(client):
        with ThreadPoolExecutor(1) as threads:
            steps = {
                "activities": [BillingActivities(ctx).push_events],
                "activity_executor": threads,
            }
            # Debug mode lifts the limit of 2 s on a task, which a garbage collection can exceed.
            flows = {"workflows": [PushLedger], "debug_mode": True}
            async with Worker(client, task_queue=TASK_QUEUE, **flows, **steps):
                handle = client.get_workflow_handle(export.WORKFLOW_ID)
                await handle.result()
                return (await handle.fetch_history()).to_json()

    export.start_push(ctx)
    export.start_push(ctx)
    history = ctx.temporal.call(work, timeout=120)

    assert stripe.totals == {
        RUNS: 3,
        ("cus_acme", "midwatch_sandbox_milliseconds"): 3 * 4213,
        ("cus_acme", "midwatch_mib_milliseconds"): 3 * 4213 * 512,
        ("cus_acme", "midwatch_shared_model_microdollars"): 3 * 1234,
    }
    assert "did not take every event" in history
    assert KEY not in history
    assert export.status(ctx, operator) == {
        "format": "stripe",
        "sent": 12,
        "waiting": 0,
        "set_aside": 0,
        "trouble": None,
    }


@on_both_databases
def test_an_endpoint_gets_the_feeds_events_once_across_an_outage_and_a_move(
    ctx, operator, acme, openmeter, monkeypatch
):
    monkeypatch.setattr(export, "_BATCH", 2)
    finished(ctx, acme)
    push_all(ctx)
    for _ in range(4):
        finished(ctx, acme)

    configure(ctx, billing_url=f"http://127.0.0.1:{free_port()}/")
    assert export.push_batch(ctx).error == "no answer (ConnectError)"
    configure(ctx, billing_url=openmeter.url, billing_key="stale")
    assert export.push_batch(ctx).error == "HTTP 401 Not now, Bearer [key]"
    configure(ctx, billing_key=KEY)
    openmeter.faults, asked = [429], openmeter.requests
    assert export.push_batch(ctx).retry_after == timedelta(seconds=2)
    assert openmeter.requests == asked + 1
    assert export.status(ctx, operator)["waiting"] == 4

    push_all(ctx)
    events = feed.events(ctx, operator)["events"]
    assert sorted(openmeter.events, key=events.index) == events


@on_both_databases
def test_a_refused_event_is_set_aside_holds_up_no_other_and_can_be_sent_again(
    ctx, operator, acme, stripe
):
    finished(ctx, accounts.create(ctx, operator, "bolt", "small", "cus_blot"))
    finished(ctx, acme)
    push_all(ctx)
    assert stripe.totals == {RUNS: 1}
    (aside,) = export.set_aside(ctx, operator)["items"]
    assert aside["tenant"] == "bolt"
    assert "Stripe has no customer cus_blot; correct it with " in aside["why"]
    assert stripe.rejected == []

    accounts.set_billing_id(ctx, operator, "bolt", "cus_bolt")
    assert export.retry(ctx, operator)["waiting"] == 1
    push_all(ctx)
    assert stripe.totals == {RUNS: 1, ("cus_bolt", "midwatch_runs"): 1}


@pytest.mark.parametrize("billing_id", ["cus_gone", "cus_acme?x", "cus_acme/../cus_bolt"])
def test_nothing_is_sent_for_a_deleted_or_mistyped_customer(
    ctx, operator, acme, stripe, billing_id
):
    finished(ctx, accounts.set_billing_id(ctx, operator, "acme", billing_id))
    push_all(ctx)
    assert (stripe.requests, export.status(ctx, operator)["set_aside"]) == (0, 1)


def test_a_customer_is_looked_up_until_stripe_answers_and_then_no_more(ctx, acme, stripe):
    finished(ctx, acme)
    stripe.lookup_fault = 429
    assert (export.push_batch(ctx).retry_after, stripe.requests) == (timedelta(seconds=2), 0)
    stripe.lookup_fault = None
    for _ in range(2):
        push_all(ctx)
        finished(ctx, acme)
    assert (stripe.totals, stripe.lookups) == ({RUNS: 2}, ["cus_acme"] * 2)


def test_an_event_that_stripe_refuses_at_once_is_set_aside(ctx, operator, acme, stripe, clock):
    finished(ctx, acme)
    clock.time += timedelta(days=36)
    push_all(ctx)
    assert "past 35 calendar days" in export.set_aside(ctx, operator)["items"][0]["why"]


@on_both_databases
def test_what_stripe_took_and_then_rejected_can_be_sent_again(
    ctx, operator, acme, stripe, clock, url, operator_key, monkeypatch
):
    def one_run_for(billing_id):
        clock.time += timedelta(hours=1)
        finished(ctx, accounts.set_billing_id(ctx, operator, "acme", billing_id))
        push_all(ctx)
        return clock.time.isoformat()

    told = []
    monkeypatch.setattr(export.outbox, "enqueue", lambda *_, title, **__: told.append(title))
    stripe.lookup_fault = 403  # The key may only write meter events.
    one_run_for("cus_acme")
    mistyped = one_run_for("cus_amce")
    assert set(told) == {"Stripe's customer ids cannot be checked"}
    stripe.lookup_fault = None
    one_run_for("cus_acne")  # This one is set aside, so it is for `retry` to send.
    corrected = one_run_for("cus_acme")
    assert (stripe.totals, len(stripe.rejected)) == ({RUNS: 2}, 1)

    words = f"billing resend --tenant acme --since {mistyped} --until {corrected}"
    for _ in range(2):
        done = CliRunner().invoke(
            app, words, env={"MIDWATCH_URL": url, "MIDWATCH_API_KEY": operator_key}
        )
        assert "1 waiting, 1 set aside" in done.output
        push_all(ctx)
        assert stripe.totals == {RUNS: 3}


@pytest.mark.parametrize(("hours", "set_aside"), [(22, 0), (25, 1)])
def test_a_crash_after_sending_counts_nothing_twice_however_long_it_lasts(
    ctx, operator, acme, stripe, clock, monkeypatch, hours, set_aside
):
    def die_before_recording(ctx, requests, deliver=export_http.deliver):
        deliver(ctx, requests)
        raise SystemExit

    finished(ctx, acme)
    with monkeypatch.context() as patch:
        patch.setattr(export_http, "deliver", die_before_recording)
        with pytest.raises(SystemExit):
            export.push_batch(ctx)
    clock.time += timedelta(hours=hours)
    push_all(ctx)
    assert stripe.totals == {RUNS: 1}
    assert export.status(ctx, operator)["set_aside"] == set_aside


def test_a_rate_limited_request_is_still_sent_days_later(ctx, acme, stripe, clock):
    finished(ctx, acme)
    stripe.faults = [429]
    export.push_batch(ctx)
    clock.time += timedelta(days=3)
    push_all(ctx)
    assert stripe.totals == {RUNS: 1}


def test_a_misspelt_meter_stops_the_push_before_any_event_is_skipped(ctx, operator, acme, stripe):
    finished(ctx, acme)
    configure(ctx, billing_meters=("run",))
    with pytest.raises(Invalid, match="names 'run'; use only runs, "):
        export.push_batch(ctx)
    with pytest.raises(Invalid, match="names 'run'"):
        export.status(ctx, operator)
    configure(ctx, billing_meters=("runs",))
    push_all(ctx)
    assert stripe.totals == {RUNS: 1}


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("30", 30),
        ("0", 1),
        ("999999", 3600),
        ("Wed, 15 Jan 2025 12:01:00 GMT", 60),
        ("soon", None),
        ("9" * 40, None),
        ("", None),
    ],
)
def test_retry_after_is_read_in_both_forms_and_kept_in_bounds(header, seconds):
    wait = parse_retry_after(header, datetime(2025, 1, 15, 12, tzinfo=UTC))
    assert wait == (seconds and timedelta(seconds=seconds))
