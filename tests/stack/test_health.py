from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from midwatch.api.app import create_app
from midwatch.model.errors import Unavailable
from midwatch.records import runs
from midwatch.stack.ports import free_port
from midwatch.telemetry import metrics
from tests.support import web


@pytest.fixture
def overrides():
    return {"metrics_listen": f"127.0.0.1:{free_port()}"}


@pytest.fixture
def api(ctx):
    with TestClient(create_app(ctx)) as api:
        yield api


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def failing(reply):
    return {name for name, state in reply.json().items() if state != "ok"}


def test_with_no_worker_the_api_serves_but_work_does_not_get_done(temporal, api):
    reply = api.get("/readyz")
    assert (reply.status_code, failing(reply)) == (200, {"workers"})
    assert {"records", "s3", "temporal"} < set(reply.json())
    assert api.get("/readyz?strict=1").status_code == 503
    seen = samples(api.get("/metrics").text)
    assert (seen["midwatch_healthy",], seen["midwatch_check_ok", "workers"]) == (0, 0)
    assert seen["midwatch_check_ok", "temporal"] == 1


def test_without_temporal_the_api_is_alive_but_not_ready(api):
    reply = api.get("/readyz")
    assert (reply.status_code, failing(reply)) == (503, {"temporal", "workers"})
    assert reply.json()["temporal"] == "failing"
    assert api.get("/healthz").status_code == 200


def test_metrics_count_open_runs_and_name_no_tenant(ctx, tenant, api):
    now = ctx.now()
    row = {"tenant_id": tenant.id, "task": "t", "workspace": "w", "trigger": "api", "actor": "a"}
    with ctx.db.write(tenant.id) as tx:
        for status, hours in (("queued", 1), ("queued", 0), ("paused", 5), ("failed", 9)):
            then = now - timedelta(hours=hours)
            runs.insert(tx, **row, status=status, queued_at=then, admitted_at=then)
    text = api.get("/metrics").text
    seen = samples(text)
    assert [seen["midwatch_runs", status] for status in ("queued", "paused", "running")] == [
        2,
        1,
        0,
    ]
    assert 3600 <= seen["midwatch_longest_wait_seconds",] < 2 * 3600
    assert tenant.name not in text


def test_the_api_adds_the_metrics_of_the_worker_beside_it(ctx, api):
    assert ("midwatch_pool_idle",) not in samples(api.get("/metrics").text)
    with metrics.serving(ctx.settings.metrics_listen):
        assert ("midwatch_pool_idle",) in samples(api.get("/metrics").text)
        assert web.get(f"http://{ctx.settings.metrics_listen}/readyz").status_code == 200


@pytest.mark.parametrize("listen", ["8421", "127.0.0.1:http", "127.0.0.1:70000"])
def test_a_wrong_metrics_address_is_explained(listen):
    with pytest.raises(Unavailable, match="MIDWATCH_METRICS_LISTEN"), metrics.serving(listen):
        pass
