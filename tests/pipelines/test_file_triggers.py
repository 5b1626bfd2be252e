import json
from datetime import timedelta

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.runs.run import Status
from midwatch.service import events
from midwatch.service.billing import quota, tiers
from midwatch.service.pipelines import pipeline_runs
from midwatch.service.sync import transfer
from midwatch.service.tasks import revisions
from midwatch.service.triggers import file_watches
from midwatch.service.workspaces import prune
from tests.support.postgres import on_both_databases
from tests.support.simulator import FAILED
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.guests import FakeGuest


def watching(*paths):
    return {"triggers": {"files": paths}}


@pytest.fixture
def push(flow):
    return WorkspaceDriver(flow.ctx, flow.tenant).push


def look(flow, after=5):
    """The periodic job runs that many seconds later. Gives the events of all runs so far."""
    flow.sim.pass_time(after)
    file_watches.start_runs(flow.ctx)
    flow.admit()
    with flow.ctx.db.read() as tx:
        return [json.loads(events.load(flow.ctx, tx, run)) for run in flow.runs(trigger="files")]


def write(flow, path):
    """The one running job writes that file, and succeeds."""
    [run], guest = flow.runs(status=Status.RUNNING), FakeGuest()
    transfer.sync_in(flow.ctx, run.current, guest)
    guest.write(path, run.id.encode())
    transfer.sync_out(flow.ctx, run.current, guest)
    flow.finish(run.task)


@on_both_databases
def test_a_burst_gives_one_run_and_what_comes_during_it_gives_the_next(flow, push):
    push({"inbox/before": b"0"})
    flow.apply(sort=watching("inbox/"))
    for name in ("inbox/a", "other", "inbox/b"):
        push({name: b"1"})
        assert look(flow, after=2) == []
    assert look(flow) == [{"version": 4, "paths": ["inbox/a", "inbox/b"]}]

    push({"inbox/c": b"1"})
    assert len(look(flow)) == 1
    write(flow, "inbox/own")
    assert look(flow)[1:] == [{"version": 6, "paths": ["inbox/c"]}]
    write(flow, "inbox/own")
    push({"inbox-not/a": b"1"})
    assert len(look(flow)) == 2


def test_pushes_that_never_pause_still_start_a_run(flow, push):
    flow.apply(sort=watching("*.csv"))
    counts = [push({"a.csv": str(n).encode()}) and len(look(flow, after=4)) for n in range(15)]
    assert counts == [0] * 14 + [1]


def test_tasks_that_feed_each_other_stop_and_say_so(flow, push):
    flow.apply(ping=watching("ping"), pong=watching("pong"), relay={"after": "pong"})
    for total in (1, 2):
        push({"ping": str(total).encode()})
        while look(flow) and (going := flow.runs(status=Status.RUNNING)):
            write(flow, {"ping": "pong", "pong": "other", "relay": "ping"}[going[0].task])
        assert flow.states("ping") == flow.states("pong") == ["succeeded"] * 3 * total
    [(kind, text)] = flow.notified()
    assert kind == "loop"
    assert "ping, pong, ping, pong, ping, pong" in text


def test_a_change_is_not_missed_if_its_versions_were_pruned(flow, push):
    push({"other": b"0"})
    flow.apply(sort=watching("inbox/"))
    push({"inbox/a": b"1"})
    push({"other": b"1"})
    flow.sim.pass_time(60)
    assert prune.OldFiles.find(
        flow.ctx, flow.tenant.id, None, flow.ctx.now() - timedelta(seconds=1)
    ).remove(flow.ctx)
    assert look(flow) == [{"version": 3, "paths": ["inbox/a"]}]


def test_only_an_approved_trigger_watches(flow, push):
    flow.apply(sort=watching("inbox/"))
    revisions.revoke(*flow.owner, "sort")
    push({"inbox/a": b"1"})
    assert look(flow) == []
    with pytest.raises(Invalid, match=r"triggers\.files"):
        flow.apply(sort=watching("../inbox"))


def test_a_change_waits_for_room_in_a_full_queue(flow, push, monkeypatch):
    flow.apply(sort=watching("inbox/"), other={})
    tier = tiers.tier_named(flow.ctx, flow.tenant.tier).model_copy(update={"max_queued_runs": 1})
    monkeypatch.setattr(quota, "tier_named", lambda *_: tier)
    flow.sim.slots = 1
    flow.sim.pass_time(0)
    flow.start("other")
    flow.start("other")
    push({"inbox/a": b"1"})
    assert look(flow) == []
    flow.drain()
    assert look(flow) == [{"version": 1, "paths": ["inbox/a"]}]
    assert flow.states("sort") == ["running"]


def test_a_retry_has_the_same_event_and_waits_its_turn(flow, push):
    flow.apply(sort=watching("inbox/"))
    push({"inbox/a": b"1"})
    [event] = look(flow)
    failed = flow.finish("sort", FAILED)
    push({"inbox/b": b"1"})
    look(flow)
    again = flow.sim[pipeline_runs.retry(*flow.owner, failed)["id"]]
    flow.admit()
    assert flow.sim[again.id].status is Status.QUEUED
    with flow.ctx.db.read() as tx:
        assert json.loads(events.load(flow.ctx, tx, again)) == event
    flow.drain()
