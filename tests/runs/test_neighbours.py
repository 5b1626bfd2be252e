"""One tenant can neither slow nor overcharge another."""

import asyncio
import json
import threading
from datetime import timedelta
from functools import partial

import httpx
import pytest
import sqlalchemy as sa

from midwatch.api.app import create_app
from midwatch.api.long_polls import MAX_WAITING, LongPolls
from midwatch.cli.framework import Invocation, long_table
from midwatch.model.access import Caller, Role
from midwatch.model.errors import OverLimit, RateLimited, SandboxLost
from midwatch.model.runs.run import Trigger
from midwatch.model.task import TaskSpec
from midwatch.model.units import MiB
from midwatch.sandbox.types import Exited, Output
from midwatch.service import logs
from midwatch.service.attempts.event_reader import EventReader
from midwatch.service.runs import control, requests
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts, api_keys
from tests.support.postgres import on_both_databases
from tests.support.runs import printed
from tests.support.waiting import eventually


def test_a_bill_is_the_jobs_own_time_however_late_it_is_written(stack, midwatch):
    client = midwatch.client
    run = client.runs.start(midwatch.task(command="echo 1; sleep 1; echo 2; sleep 1"))["id"]
    printed(client, run, "1")
    with stack.ctx.db.write("a long transaction"):
        began = stack.ctx.now()
        eventually(lambda: (stack.ctx.now() - began).total_seconds() > 8)
    record = client.runs.wait(run)
    assert record["status"] == "succeeded"
    assert 2 <= float(record["usage"]["sandbox_seconds"]) < 8


def test_events_that_are_read_ahead_keep_their_order_and_their_error():
    def events():
        yield from (Output(1, b"x" * MiB, n) for n in range(40))
        yield Exited(0)
        raise SandboxLost

    reader, seen = EventReader(lambda: "then"), []
    with pytest.raises(SandboxLost):
        seen.extend(reader.read_ahead(events()))
    assert [event.end_offset for event in seen[:-1]] == [*range(40)]
    assert (seen[-1], reader.exited_at) == (Exited(0), "then")


@pytest.fixture
def overrides(tmp_path):
    (tmp_path / "tiers.toml").write_text("[power]\nmax_tasks = 3\nmax_queued_runs = 60\n")
    return {"tiers_file": tmp_path / "tiers.toml"}


@pytest.fixture
def statements(ctx):
    """The statements of each write transaction, a list for each."""
    found = []

    def note(_connection, _cursor, statement, *_):
        if statement == "BEGIN IMMEDIATE":
            found.append([])
        elif found and not statement.startswith(("SELECT", "BEGIN")):
            found[-1].append(statement)

    sa.event.listen(ctx.db._engine, "before_cursor_execute", note)
    return found


def drafts(names, **keys):
    return {name: revisions.TaskDraft(TaskSpec(command=f"echo {name}", **keys)) for name in names}


@on_both_databases
def test_max_tasks_refuses_only_new_tasks(ctx, operator, tenant, settings):
    owner = ctx, operator, tenant.name
    revisions.apply(*owner, drafts("abc"))
    with pytest.raises(OverLimit, match="make 4 tasks, over the power tier's max_tasks of 3"):
        revisions.apply(*owner, drafts("cd", retries=1))
    settings.tiers_file.write_text("[power]\nmax_tasks = 1\n")
    revisions.apply(*owner, drafts("abc", retries=2))
    assert [task["name"] for task in revisions.listing(*owner, None, 9)["items"]] == [*"abc"]


def test_apply_writes_with_the_same_statements_for_any_number_of_tasks(
    ctx, operator, tenant, settings, statements
):
    settings.tiers_file.write_text("[power]\n")
    nightly = {"schedule": "0 3 * * *", "timezone": "UTC"}
    counts = []
    for names in (["one"], [f"task-{n}" for n in range(200)]):
        statements.clear()
        revisions.apply(ctx, operator, tenant.name, drafts(names, **nightly))
        counts.append(len(statements[0]))
    assert counts[0] == counts[1]


@on_both_databases
def test_max_queued_runs_bounds_the_queue_and_revoking_empties_it_in_batches(
    sim, ctx, operator, tenant, statements
):
    start = partial(requests.start, ctx, operator, tenant.name, "report", {})
    tomorrow = ctx.now() + timedelta(days=1)
    queued = [start(at=tomorrow, key=str(n))["id"] for n in range(60)]
    with pytest.raises(OverLimit, match="60 runs are already queued"):
        start(at=tomorrow)
    assert start(at=tomorrow, key="0")["id"] == queued[0]
    due = sim[sim.arrive(tenant, "report", Trigger.SCHEDULE)]
    assert (due.status, due.reason) == ("refused", "quota")

    statements.clear()
    revisions.revoke(ctx, operator, tenant.name, "report")
    assert {(sim[run].status, sim[run].reason) for run in queued} == {("cancelled", "revoked")}
    closed = [sum("finished_at=" in each for each in transaction) for transaction in statements]
    assert max(closed, default=0) <= 25


@pytest.mark.parametrize("closer", ["workflow", "person"])
def test_a_stopped_run_that_a_crash_left_queued_never_starts(
    sim, ctx, operator, tenant, monkeypatch, closer
):
    sim.slots = 0
    sim.pass_time(0)
    run = sim.ask(tenant)
    monkeypatch.setattr(control, "_close_all", lambda *_: None)
    revisions.revoke(ctx, operator, tenant.name, "report")
    sim.slots = 1
    sim.pass_time(0)
    sim.task(tenant)
    assert sim.running() == []
    sim.ask_again(tenant, run) if closer == "workflow" else sim.control("cancel", tenant, run)
    assert (sim[run].status, sim[run].reason) == ("cancelled", "revoked")


@on_both_databases
def test_waiting_requests_share_one_query_and_are_limited_per_tenant(
    sim, ctx, operator, tenant, monkeypatch
):
    run, polls, asked = sim.ask(tenant), LongPolls(ctx), []
    log_sizes_of_open = requests.log_sizes_of_open
    monkeypatch.setattr(
        requests, "log_sizes_of_open", lambda *args: asked.append(1) or log_sizes_of_open(*args)
    )
    greedy = Caller("key:a", Role.OWNER, tenant.name)

    async def wait():
        ends = [asyncio.create_task(polls.wait(greedy, run, 60)) for _ in range(MAX_WAITING)]
        output = asyncio.create_task(polls.wait(operator, run, 60, log_size=0))
        await asyncio.sleep(0)
        with pytest.raises(RateLimited, match="200 of your requests are already waiting"):
            await polls.wait(greedy, run, 60)
        log = logs.LogWriter(ctx, sim[run].current)
        log.write(logs.STDOUT, b"x", 1)
        log.flush()
        await asyncio.wait_for(output, 30)
        assert not any(end.done() for end in ends)
        sim.finish(run)
        await asyncio.wait_for(asyncio.gather(*ends), 30)
        await polls.wait(greedy, run, 60)

    asyncio.run(wait())
    assert len(asked) < 10


class Burst:
    """100 requests with the greedy keys, whose lookups hang until another key has its answer."""

    def __init__(self, ctx, monkeypatch):
        self.api, self.monkeypatch = httpx.ASGITransport(create_app(ctx)), monkeypatch

    async def ask(self, key):
        async with httpx.AsyncClient(transport=self.api, base_url="http://api") as http:
            headers = {"Authorization": f"Bearer {key}"}
            return (await http.get("/v1/tenants/-/runs", headers=headers)).status_code

    async def statuses(self, greedy, other):
        authenticate, other_is_answered = api_keys.authenticate, threading.Event()

        def slow_for_greedy(ctx, key):
            assert key == other or other_is_answered.wait(60)
            return authenticate(ctx, key)

        await asyncio.gather(*map(self.ask, [*greedy, other]))
        self.monkeypatch.setattr(api_keys, "authenticate", slow_for_greedy)
        # The pool has 40 threads.
        burst = [asyncio.create_task(self.ask(key)) for key in greedy * (100 // len(greedy))]
        first = await asyncio.create_task(self.ask(other))
        other_is_answered.set()
        return set(await asyncio.gather(*burst)), first


@pytest.mark.parametrize("keys", [1, 50])
def test_a_tenants_burst_does_not_queue_ahead_of_another_tenant(
    ctx, tenant, operator, monkeypatch, keys
):
    accounts.create(ctx, operator, "other", "power")
    greedy = [api_keys.create(ctx, operator, tenant.name, Role.OWNER)["key"] for _ in range(keys)]
    other = api_keys.create(ctx, operator, "other", Role.OWNER)["key"]
    assert asyncio.run(Burst(ctx, monkeypatch).statuses(greedy, other)) == ({200}, 200)


def test_a_burst_with_a_revoked_key_does_not_delay_its_tenant(ctx, tenant, operator, monkeypatch):
    revoked, valid = (api_keys.create(ctx, operator, tenant.name, Role.OWNER) for _ in "ab")
    burst = Burst(ctx, monkeypatch)
    assert asyncio.run(burst.ask(revoked["key"])) == 200
    api_keys.revoke(ctx, operator, revoked["id"])
    assert asyncio.run(burst.statuses([revoked["key"]], valid["key"])) == ({401}, 200)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_long_list_is_printed_as_it_arrives(capsys, as_json):
    def rows():
        yield from ([n] for n in range(1500))
        so_far = capsys.readouterr().out
        assert "999" in so_far
        print(so_far, end="")

    cli = Invocation(None, None, as_json, None)
    assert cli.stream(rows(), lambda rows: long_table(["n"], rows)) == 1500
    whole = (
        json.dumps([[n] for n in range(1500)], indent=2)
        if as_json
        else "\n".join(["N", *map(str, range(1500))])
    )
    assert capsys.readouterr().out == f"{whole}\n"
