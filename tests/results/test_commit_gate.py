"""`gates.commit: ask`."""

from datetime import timedelta
from functools import partial

import pytest

from midwatch.model.files.read_first import Reads
from midwatch.model.runs.activity_io import Request
from midwatch.model.runs.run import Outcome, Status
from midwatch.records import attempts, runs, versions
from midwatch.service.runs import admission, gates, lifecycle, settlement
from midwatch.service.runs.ownership import Workflow
from midwatch.service.workspaces import history
from tests.support import eventually
from tests.support.runs import containers_of, slots_taken

ASK = {"gates": {"commit": "ask"}}


@pytest.fixture
def held(ctx, operator, tenant, ws, job):
    """A run that waits at the gate, and that gate."""
    ws.push({"a": b"old", "b": b"old"})
    started = job({"a": b"run"}, **ASK)
    assert settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED)).record is None
    [gate] = gates.waiting(ctx, operator, tenant.name, None, 9)["items"]
    assert (gate["kind"], gate["detail"]) == ("commit", "1 changed (a) in the workspace default")
    return started, gate["id"]


def test_a_run_that_changed_nothing_does_not_ask(job):
    assert job(**ASK).settle().status == "succeeded"


def test_the_files_that_a_person_reads_are_named_before_gits_own(ctx, operator, tenant, ws, job):
    started = job({f".git/{n}": b"git" for n in range(60)} | {"src/fix.py": b"fixed"}, **ASK)
    settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED))
    [gate] = gates.waiting(ctx, operator, tenant.name, None, 9)["items"]
    assert gate["detail"].startswith("61 added (src/fix.py, .git/")
    page = partial(history.changes, *ws.at, None, None, run=gate["run"], limit=40, git_last=True)
    listed = [file["path"] for file in page()["items"] + page(after=page()["next"])["items"]]
    assert listed == ["src/fix.py", *sorted(f".git/{n}" for n in range(60))]
    gates.decide(ctx, operator, tenant.name, gate["id"], allow=True)
    run = started.settle()
    with ctx.db.read() as tx:
        assert versions.newest(tx, run_id=run.id).paths[0] == "src/fix.py"


def test_the_diff_shows_what_allowing_would_commit(ctx, operator, tenant, ws):
    ws.push({"unread": b"old"})
    started = ws.start(guardrails={"read_first": "enforce"}, **ASK)
    started.guest.traced = Reads(set(), True)
    for path in ("unread", "new"):
        started.guest.write(path, b"run")
    started.sync_out()
    settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED))
    [gate] = gates.waiting(ctx, operator, tenant.name, None, 9)["items"]
    shown = history.changes(*ws.at, None, None, run=gate["run"], limit=9)["items"]
    assert ([file["path"] for file in shown], "unread" in gate["detail"]) == (["new"], False)
    gates.decide(ctx, operator, tenant.name, gate["id"], allow=True)
    started.settle()
    assert ws.files() == {"unread": b"old", "new": b"run"}


def test_a_new_workflow_merges_into_the_head_of_that_time(ctx, operator, tenant, ws, held):
    started, gate = held
    with ctx.db.write(tenant.id) as tx:
        lifecycle.replace_workflow(ctx, tx, started.run)
        workflow = Workflow(runs.get(tx, started.run.id).workflow_id, "second")
    assert gate in admission.admit(ctx, workflow, Request(tenant.name, "task")).summary
    ws.push({"b": b"mine"})
    gates.decide(ctx, operator, tenant.name, gate, allow=True)
    record = admission.admit(ctx, workflow, Request(tenant.name, "task")).record
    assert (record["status"], record["attempts"], record["version"]) == ("succeeded", 1, 3)
    assert ws.files() == {"a": b"run", "b": b"mine"}


def test_the_job_is_billed_and_the_wait_is_not(ctx, operator, tenant, job):
    started, now = job({"a": b"run"}, **ASK), ctx.now()
    with ctx.db.write(tenant.id) as tx:
        attempts.update(tx, started.attempt, started_at=now - timedelta(seconds=90), ended_at=now)
    settlement.settle(ctx, started.attempt, Outcome(Status.SUCCEEDED))
    ctx.now.time += timedelta(hours=2)
    [gate] = gates.waiting(ctx, operator, tenant.name, None, 9)["items"]
    gates.decide(ctx, operator, tenant.name, gate["id"], allow=True)
    assert started.settle().usage["sandbox_seconds"] == "90.000"


@pytest.mark.parametrize("how", ["were denied", "were not allowed in time"])
def test_changes_that_are_not_allowed_stay_recoverable(ctx, operator, tenant, ws, held, how):
    started, gate = held
    if how == "were denied":
        gates.decide(ctx, operator, tenant.name, gate, allow=False)
    ctx.now.time += timedelta(hours=13)
    gates.remind_and_expire(ctx)
    ended = started.settle()
    assert (ended.reason, ended.version) == ("gate_denied", None)
    assert ended.message.startswith(f"Its changes {how}")
    assert (ws.files()["a"], ws.files(run=ended.id)["a"]) == (b"old", b"run")


def test_it_waits_without_sandbox_or_slot_and_the_follower_waits_too(stack, midwatch):
    client = midwatch.client
    task = midwatch.task(command="echo new > a", **ASK)
    follower = midwatch.task(command="cat a", after=task)
    run = client.runs.start(task)["id"]
    [gate] = eventually(client.gates.list)
    assert client.runs.get(run)["status"] == "waiting"
    assert (containers_of(stack, run), slots_taken(stack)) == ([], 0)
    stack.restart("worker")
    assert client.runs.list(task=follower) == []
    midwatch("gates", "allow", gate["id"])
    assert client.runs.wait(run, 120)["version"] == 1
    [followed] = client.runs.list(task=follower)
    assert client.runs.wait(followed["id"], 120)["status"] == "succeeded"
    assert client.runs.logs(followed["id"]) == b"new\n"

    cancelled = client.runs.start(midwatch.task(command="echo newer > a", **ASK))["id"]
    eventually(client.gates.list)
    assert "-new\n+newer\n" in midwatch("files", "diff", "--run", cancelled).stdout
    client.runs.cancel(cancelled)
    assert client.runs.wait(cancelled, 120)["status"] == "cancelled"
    assert (client.gates.list(), client.files.read("a")) == ([], b"new\n")
