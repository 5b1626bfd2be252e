import pytest

from midwatch import Client
from midwatch.model.errors import Conflict, NotFound, Unauthenticated
from midwatch.service.billing import storage_meter
from midwatch.service.tenants import suspension
from tests.billing.entries import admit, finished, settle
from tests.billing.sample_tenant import rows_of
from tests.support.postgres import on_both_databases
from tests.workspaces.driver import WorkspaceDriver


@on_both_databases
def test_a_removed_tenant_leaves_only_its_usage(ctx, acme, clock, url, client):
    key = client.for_tenant("acme").keys.create("owner")["key"]
    WorkspaceDriver(ctx, acme).push({"report.txt": b"figures"})
    finished(ctx, acme, sandbox_ms=1500)
    storage_meter.read_storage(ctx)
    events = client.usage.events()
    assert any(acme.id in found.name for found in ctx.bucket.list(""))

    client.tenants.remove("acme")

    assert not any(acme.id in found.name for found in ctx.bucket.list(""))
    assert set(rows_of(ctx, acme)) == {"ledger", "totals"}
    with Client(url, key) as owner, pytest.raises(Unauthenticated):
        owner.usage.allowance()
    with pytest.raises(NotFound):
        client.tenants.remove("acme")

    successor = client.tenants.create("acme", "small")
    assert [row["runs"] for row in client.for_tenant("acme").usage.list()] == [0]
    assert client.usage.events() == events
    clock.set("2025-02-01T00:00")
    rows = client.usage.list("2025-01", all_tenants=True)
    assert {r["tenant_id"]: (r["runs"], r["final"]) for r in rows if r["tenant"] == "acme"} == {
        acme.id: (1, True),
        successor["id"]: (0, True),
    }


def test_a_tenant_is_not_removed_before_its_last_run_is_billed(ctx, acme, client, monkeypatch):
    monkeypatch.setattr(suspension, "_STOP_TIMEOUT_SECONDS", 0)
    live = admit(ctx, acme)
    with pytest.raises(Conflict, match="suspended, but some of its runs have not ended"):
        client.tenants.remove("acme")
    settle(ctx, live)
    client.tenants.remove("acme")
    assert [event["data"]["run"] for event in client.usage.events()["events"]] == [live.id]
    with pytest.raises(Conflict, match="suspend it instead"):
        client.tenants.remove("default")
