"""Two workers, each with its own dockerd, on one Temporal, PostgreSQL and S3."""

import base64
import os
import signal
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from google.protobuf.json_format import MessageToDict

from midwatch.storage.keyring import new_master_key
from tests.support import eventually, services, web
from tests.support.registries import PythonIndex, wheel
from tests.support.runs import attempts_of, bills_of, containers_of, printed, slots_taken, workflow
from tests.support.stack import Stack

TIERS = "[power]\n[three]\nruns_per_month = 3\n[single]\nconcurrent_runs = 1\n"
FIRST_HANGS = (
    'echo "$MIDWATCH_ATTEMPT" > attempt; echo up; [ "$MIDWATCH_ATTEMPT" != 1 ] || sleep "$FOR"'
)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, minio, postgres, dockerd, second_dockerd, upstreams):
    """The stacks by host id. Histories are encrypted here, so all of this tries the codec too."""
    folder = tmp_path_factory.mktemp("installation")
    (folder / "tiers.toml").write_text(TIERS)
    new_master_key(folder / "master.key")
    with ExitStack() as exits:
        shared = {
            **minio.settings,
            **upstreams.settings,
            **exits.enter_context(services.temporal(tmp_path_factory.mktemp("temporal"))).settings,
            "s3_bucket": "two-hosts",
            "database_url": postgres.new_database(),
            "master_key_file": folder / "master.key",
            "tiers_file": folder / "tiers.toml",
            "temporal_encrypt": True,
            "host_grace": "8s",
            "pool_size": 0,
        }
        stacks = [
            exits.enter_context(
                Stack(
                    tmp_path_factory.mktemp("host"),
                    docker_host=d.docker_host,
                    base_image=d.base_image,
                    **shared,
                )
            )
            for d in (dockerd, second_dockerd)
        ]
        yield {(stack.home / "host.id").read_text(): stack for stack in stacks}


@pytest.fixture
def one(hosts):
    return next(iter(hosts.values()))


@pytest.fixture
def midwatch(one, tmp_path):
    with closing(one.new_tenant(tmp_path)) as cli:
        yield cli


def host_of(hosts, run):
    return hosts[attempts_of(next(iter(hosts.values())), run)[-1].host_id]


def test_runs_spread_over_both_and_live_control_reaches_the_right_one(hosts, midwatch):
    client, task = midwatch.client, midwatch.task(command="echo up; sleep 900")
    runs = [client.runs.start(task)["id"] for _ in range(2)]
    for run in runs:
        printed(client, run, "up")
    assert {host_of(hosts, run) for run in runs} == set(hosts.values())

    def states():
        return [containers_of(host_of(hosts, run), run)[0]["State"] for run in runs]

    for run, expected in zip(runs, (["paused", "running"], ["paused", "paused"]), strict=True):
        client.runs.pause(run)
        eventually(lambda expected=expected: states() == expected)
    for run in runs:
        assert midwatch("cancel", run, json=True)["status"] == "cancelled"
        assert containers_of(host_of(hosts, run), run) == []


def test_an_environment_reaches_both_without_the_index(hosts, midwatch, upstreams):
    client, index = midwatch.client, PythonIndex(upstreams.host(), [wheel("alpha", "1.0")])
    task = midwatch.task(
        command="python3 -c 'import alpha; print(alpha.VERSION)' && sleep 900",
        dependencies={"python": ["alpha"], "index": index.url},
    )
    client.dependencies.wait(task)
    asked = len(index.host.requests)
    runs = [client.runs.start(task)["id"] for _ in range(2)]
    for run in runs:
        printed(client, run, "1.0")
    assert {host_of(hosts, run) for run in runs} == set(hosts.values())
    assert len(index.host.requests) == asked
    for run in runs:
        midwatch("cancel", run)


def test_quotas_hold_across_them(hosts, one, tmp_path):
    with closing(one.new_tenant(tmp_path, tier="three")) as midwatch, ExitStack() as exits:
        task = midwatch.task(command="true")
        servers = [
            exits.enter_context(closing(s.cli_for("owner", midwatch.tenant)))
            for s in hosts.values()
        ]
        started = [server.client.runs.start(task)["id"] for _ in range(10) for server in servers]
        records = [midwatch.client.runs.wait(run) for run in started]
    assert sorted(record["reason"] or "" for record in records) == [""] * 3 + ["quota"] * 17

    with closing(one.new_tenant(tmp_path, tier="single")) as midwatch:
        task = midwatch.task(command="true")
        started = [midwatch.client.runs.start(task)["id"] for _ in range(3)]
        spans = sorted(
            (r["started_at"], r["finished_at"]) for r in map(midwatch.client.runs.wait, started)
        )
    assert [time for span in spans for time in span] == sorted(
        time for span in spans for time in span
    )


def test_a_host_frozen_past_the_grace_commits_nothing_and_is_not_billed(hosts, one, midwatch):
    client = midwatch.client
    run = client.runs.start(midwatch.task(command=FIRST_HANGS, env={"FOR": "3"}))["id"]
    printed(client, run, "up")
    frozen = host_of(hosts, run)
    worker = frozen.kill("worker", signal.SIGSTOP)
    try:
        record = client.runs.wait(run, timeout=200)
        assert len(containers_of(frozen, run)) == 1
    finally:
        os.kill(worker, signal.SIGCONT)
    assert (record["status"], record["attempts"], record["version"]) == ("succeeded", 2, 1)
    assert host_of(hosts, run) is not frozen

    eventually(lambda: containers_of(frozen, run) == [])
    assert client.runs.get(run) == record
    assert (client.files.read("attempt"), len(list(client.files.log()))) == (b"2\n", 1)
    [bill], last = bills_of(one, run), attempts_of(one, run)[-1]
    billed = (last.ended_at - last.started_at) // timedelta(milliseconds=1)
    assert bill["data"]["sandbox_seconds"] == f"{billed / 1000:.3f}"


def test_histories_are_encrypted_and_only_an_operator_can_have_them_decoded(one, midwatch):
    task = midwatch.task(command="echo $WORD; exit 7", params={"WORD": ""})
    record = midwatch("run", task, "--param", "WORD=rutabaga", json=True, code=7)
    eventually(lambda: workflow(one, record, lambda handle: handle.describe()).close_time)
    events = workflow(one, record, lambda handle: handle.fetch_history()).events
    stored = b"".join(event.SerializeToString() for event in events)
    assert (b"rutabaga" in stored, b"exited with 7" in stored) == (False, False)

    typed = MessageToDict(events[0].workflow_execution_started_event_attributes.input)

    def decode(cli):
        key = {"Authorization": f"Bearer {cli.env['MIDWATCH_API_KEY']}"} if cli else {}
        return web.post(one.status["api_url"] + "/codec/decode", json=typed, headers=key)

    assert [decode(cli).status_code for cli in (None, midwatch)] == [401, 403]
    [payload] = decode(one.operator).json()["payloads"]
    assert b"rutabaga" in base64.b64decode(payload["data"])


def test_the_runs_of_a_killed_host_finish_on_the_other(hosts, midwatch):
    client, task = midwatch.client, midwatch.task(command=FIRST_HANGS, env={"FOR": "900"})
    runs = [client.runs.start(task)["id"] for _ in range(2)]
    for run in runs:
        printed(client, run, "up")
    alive, dead = hosts.values()  # The client speaks to the first.
    [spared, lost] = sorted(runs, key=lambda run: host_of(hosts, run) is dead)
    client.runs.cancel(spared)
    dead.cut_power()

    record = client.runs.wait(lost, timeout=200)
    assert (record["status"], record["attempts"]) == ("succeeded", 2)
    assert (host_of(hosts, lost), len(bills_of(alive, lost)), slots_taken(alive)) == (alive, 1, 0)
    dead.up()
    eventually(lambda: containers_of(dead, lost) == [])


def test_a_backfills_joins_run_once_though_a_worker_is_killed_between_the_parents(hosts, midwatch):
    client, (_, victim) = midwatch.client, hosts.values()
    parents = [midwatch.task(command=f"touch {name}-$MIDWATCH_DATE") for name in "abc"]
    join = midwatch.task(command="ls {a,b,c}-$MIDWATCH_DATE", after=parents)
    backfill = client.backfills.start(join, "2024-03-01", "2024-03-02")["id"]
    eventually(lambda: client.runs.list(status="succeeded"), timeout=90)
    victim.restart("worker")
    assert [record["status"] for record in client.backfills.wait(backfill)] == ["succeeded"] * 2
    assert len(client.runs.list()) == 8
