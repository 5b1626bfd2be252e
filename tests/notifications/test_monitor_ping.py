import pytest
from pydantic import SecretStr

from midwatch.model.task import TaskSpec
from midwatch.service.admin.monitor_ping import ping
from midwatch.service.tasks import revisions
from tests.support.hosts import beat


@pytest.fixture
def monitor(ctx, upstreams):
    host = upstreams.host().serve(port=80)
    url = f"http://127.0.0.1:{host.sockets[80].getsockname()[1]}/ping/abc"
    ctx.settings = ctx.settings.model_copy(update={"heartbeat_url": SecretStr(url)})
    return host


def test_the_ping_stops_when_a_due_time_goes_without_a_record(temporal, ctx, owner, monitor, later):
    spec = TaskSpec(command="true", schedule="@yearly", timezone="UTC")
    revisions.apply(*owner, {"heartbeat": revisions.TaskDraft(spec)})
    beat(ctx)
    ping(ctx)
    assert [request.target for request in monitor.requests] == ["/ping/abc"]
    later(days=367)
    beat(ctx)
    ping(ctx)
    assert len(monitor.requests) == 1


def test_there_is_no_ping_while_temporal_is_down(ctx, monitor):
    beat(ctx)
    ping(ctx)
    assert monitor.requests == []


def test_there_is_no_ping_while_no_host_can_start_a_sandbox(temporal, ctx, monitor):
    beat(ctx, fault="dockerd hangs.")
    ping(ctx)
    assert monitor.requests == []
    beat(ctx, "another")
    ping(ctx)
    assert len(monitor.requests) == 1
