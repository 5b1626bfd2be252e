import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_structured_event

from midwatch.model.errors import Conflict, Invalid
from midwatch.service.billing import feed
from midwatch.service.tenants import accounts
from tests.billing.entries import admit, finished, settle_in
from tests.support.postgres import on_both_databases


def test_an_event_is_a_cloud_event_and_never_changes(ctx, operator, acme, clock, client):
    run = finished(ctx, acme, sandbox_ms=4213, input_tokens=812, model_cost=Decimal("0.0012"))
    page = client.usage.events()
    (sent,) = page["events"]

    headers = {"content-type": "application/cloudevents+json"}
    event = from_structured_event(HTTPMessage(headers, json.dumps(sent).encode()))
    assert event.get_specversion() == "1.0"
    assert (event.get_type(), event.get_subject()) == ("midwatch.run", "acme")
    assert (event.get_id(), event.get_time()) == (sent["id"], run.admitted_at)
    assert event.get_data() == {
        "format": 1,
        "tenant_id": acme.id,
        "billing_id": "cus_acme",
        "tier": "small",
        "task": "report",
        "run": run.id,
        "runs": 1,
        "sandbox_seconds": "4.213",
        "gib_seconds": "2.1065",
        "peak_storage_bytes": 0,
        "egress_bytes": 0,
        "input_tokens": 812,
        "output_tokens": 0,
        "model_cost_usd": "0.0012",
        "shared_model_cost_usd": "0",
    }

    clock.set("2025-03-01T00:00")
    accounts.set_tier(ctx, operator, "acme", "large")
    assert client.usage.events() == page
    assert client.usage.events(page["next"]) == {"events": [], "next": page["next"]}
    with pytest.raises(Invalid, match="not a cursor"):
        client.usage.events("-1")
    with pytest.raises(Conflict, match="past the end of the feed"):
        client.usage.events("2")


@pytest.mark.parametrize("database", ["postgresql"])
def test_an_event_that_commits_after_a_later_one_is_not_skipped(ctx, operator, acme):
    bolt = accounts.create(ctx, operator, "bolt", "small")
    slow = admit(ctx, acme)
    with ctx.db.write(acme.id) as tx:
        settle_in(ctx, tx, slow)
        # Neither another tenant's run nor the reader waits for the transaction that is open.
        finished(ctx, bolt)
        first = feed.events(ctx, operator)
    second = feed.events(ctx, operator, first["next"])
    assert [event["subject"] for event in first["events"]] == ["bolt"]
    assert [event["subject"] for event in second["events"]] == ["acme"]
    assert feed.events(ctx, operator)["events"] == first["events"] + second["events"]


@on_both_databases
def test_readers_among_writers_each_get_every_event_once_in_one_order(ctx, operator):
    owners = [accounts.create(ctx, operator, f"t{n}", "power") for n in range(4)]

    def write(tenant):
        return [finished(ctx, tenant).id for _ in range(15)]

    def follow(limit):
        seen, cursor = [], None
        while True:
            quiet = all(writer.done() for writer in writers)
            page = feed.events(ctx, operator, cursor, limit)
            seen += [event["data"]["run"] for event in page["events"]]
            cursor = page["next"]
            if quiet and not page["events"]:
                return seen

    with ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(write, tenant) for tenant in owners]
        one, other = pool.map(follow, (1, 7))
    assert one == other
    assert sorted(one) == sorted(run for writer in writers for run in writer.result())
