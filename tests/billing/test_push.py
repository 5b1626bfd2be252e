from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from temporalio.worker import Worker

from midwatch.activities.billing import BillingSteps
from midwatch.model.billing.export import wait_asked
from midwatch.model.errors import Invalid
from midwatch.model.runs.temporal_names import TASK_QUEUE
from midwatch.service.billing import export, export_http, feed
from midwatch.service.tenants import accounts
from midwatch.stack.ports import free_port
from midwatch.workflows.billing import PushLedger
from tests.billing.entries import finished, on_both_databases
from tests.billing.receivers import HANG_UP, KEY, OpenMeter, Stripe, listening

RUNS = ("cus_acme", "midwatch_runs")


def configure(site, **values):
    site.settings = type(site.settings)(**dict(site.settings) | values)


@pytest.fixture
def stripe(site, clock):
    with listening(Stripe()) as stripe:
        stripe.now = clock
        configure(site, billing_format="stripe", billing_url=stripe.url, billing_key=KEY)
        yield stripe


@pytest.fixture
def openmeter(site):
    with listening(OpenMeter()) as openmeter:
        configure(site, billing_url=openmeter.url, billing_key=KEY)
        yield openmeter


def push_all(site):
    assert any(not export.push_round(site).more for _ in range(20))


def test_the_workflow_rides_out_faults_and_stripe_counts_each_run_once(
    temporal, site, operator, acme, stripe
):
    meters = ("runs", "sandbox_milliseconds", "mib_milliseconds", "shared_model_microdollars")
    configure(site, billing_meters=meters)
    unbilled = accounts.create(site, operator, "free-rider", "small")
    for tenant in (acme, acme, acme, unbilled):
        finished(site, tenant, sandbox_ms=4213, shared_model_cost=Decimal("0.0012345"))
    stripe.faults = [None, 503, HANG_UP, None, None, 429]

    async def work(client):
        with ThreadPoolExecutor(1) as threads:
            steps = {"activities": [BillingSteps(site).push_events], "activity_executor": threads}
            # Debug mode lifts the limit of 2 s on a task, which a garbage collection can exceed.
            flows = {"workflows": [PushLedger], "debug_mode": True}
            async with Worker(client, task_queue=TASK_QUEUE, **flows, **steps):
                handle = client.get_workflow_handle(export.WORKFLOW_ID)
                await handle.result()
                return (await handle.fetch_history()).to_json()

    export.start_push(site)
    export.start_push(site)
    history = site.temporal.call(work, timeout=120)

    assert stripe.totals == {
        RUNS: 3,
        ("cus_acme", "midwatch_sandbox_milliseconds"): 3 * 4213,
        ("cus_acme", "midwatch_mib_milliseconds"): 3 * 4213 * 512,
        ("cus_acme", "midwatch_shared_model_microdollars"): 3 * 1234,
    }
    assert "did not take every event" in history
    assert KEY not in history
    assert export.status(site, operator) == {
        "format": "stripe",
        "sent": 12,
        "waiting": 0,
        "set_aside": 0,
        "trouble": None,
    }


@on_both_databases
def test_an_endpoint_gets_the_feeds_events_once_across_an_outage_and_a_move(
    site, operator, acme, openmeter, monkeypatch
):
    monkeypatch.setattr(export, "_ROUND", 2)
    finished(site, acme)
    push_all(site)
    for _ in range(4):
        finished(site, acme)

    configure(site, billing_url=f"http://127.0.0.1:{free_port()}/")
    assert export.push_round(site).trouble == "no answer (ConnectError)"
    configure(site, billing_url=openmeter.url, billing_key="stale")
    assert export.push_round(site).trouble == "HTTP 401 Not now, Bearer [key]"
    configure(site, billing_key=KEY)
    openmeter.faults, asked = [429], openmeter.requests
    assert export.push_round(site).wait == timedelta(seconds=2)
    assert openmeter.requests == asked + 1
    assert export.status(site, operator)["waiting"] == 4

    push_all(site)
    events = feed.events(site, operator)["events"]
    assert sorted(openmeter.events, key=events.index) == events


@on_both_databases
def test_a_refused_event_is_set_aside_holds_up_no_other_and_can_be_sent_again(
    site, operator, acme, stripe
):
    finished(site, accounts.create(site, operator, "bolt", "small", "cus_blot"))
    finished(site, acme)
    push_all(site)
    assert stripe.totals == {RUNS: 1}
    (aside,) = export.set_aside(site, operator)["items"]
    assert aside["tenant"] == "bolt"
    assert "No such customer: 'cus_blot'" in aside["why"]

    accounts.set_billing_id(site, operator, "bolt", "cus_bolt")
    assert export.retry(site, operator)["waiting"] == 1
    push_all(site)
    assert stripe.totals == {RUNS: 1, ("cus_bolt", "midwatch_runs"): 1}


@pytest.mark.parametrize(("hours", "set_aside"), [(22, 0), (25, 1)])
def test_a_crash_after_sending_counts_nothing_twice_however_long_it_lasts(
    site, operator, acme, stripe, clock, monkeypatch, hours, set_aside
):
    def die_before_noting(site, parcels, deliver=export_http.deliver):
        deliver(site, parcels)
        raise SystemExit

    finished(site, acme)
    with monkeypatch.context() as patch:
        patch.setattr(export_http, "deliver", die_before_noting)
        with pytest.raises(SystemExit):
            export.push_round(site)
    clock.time += timedelta(hours=hours)
    push_all(site)
    assert stripe.totals == {RUNS: 1}
    assert export.status(site, operator)["set_aside"] == set_aside


def test_days_of_clear_refusals_leave_no_doubt(site, acme, stripe, clock):
    finished(site, acme)
    stripe.faults = [429]
    export.push_round(site)
    clock.time += timedelta(days=3)
    push_all(site)
    assert stripe.totals == {RUNS: 1}


def test_a_misspelt_meter_stops_the_push_before_any_event_is_passed_over(
    site, operator, acme, stripe
):
    finished(site, acme)
    configure(site, billing_meters=("run",))
    with pytest.raises(Invalid, match="names 'run'; use only runs, "):
        export.push_round(site)
    with pytest.raises(Invalid, match="names 'run'"):
        export.status(site, operator)
    configure(site, billing_meters=("runs",))
    push_all(site)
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
    wait = wait_asked(header, datetime(2025, 1, 15, 12, tzinfo=UTC))
    assert wait == (seconds and timedelta(seconds=seconds))
