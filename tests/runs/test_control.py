"""Gates, pauses and restrictions on a live run."""

from decimal import Decimal

import pytest
from temporalio.client import WorkflowUpdateFailedError

from midwatch import Conflict
from tests.support import eventually
from tests.support.runs import attempts_of, containers_of, printed, workflow

GATED = {"commands": {"touch launched*": "ask", "rm -rf /workspace*": "deny"}}


def state_of(stack, run):
    return [container["State"] for container in containers_of(stack, run)]


def gate_of(client, run):
    return eventually(lambda: [gate for gate in client.gates.list() if gate["run"] == run])[0]


def audit_of(client, run, kind):
    """Who did what, of the entries whose kind starts so."""
    entries = (e for e in client.audit.entries(run=run) if e["kind"].startswith(kind))
    return [(entry["actor"].partition(":")[0], entry["kind"]) for entry in entries]


def update(stack, record, name, *typed):
    return workflow(stack, record, lambda handle: handle.execute_update(name, args=typed))


def test_a_gate_pauses_the_sandbox_and_its_wait_is_neither_timed_nor_billed(midwatch, stack):
    client = midwatch.client
    task = midwatch.task(
        command="touch routine; touch launched; echo done", gates=GATED, timeout="4s"
    )
    run = client.runs.start(task)["id"]
    gate = gate_of(client, run)
    assert (gate["kind"], gate["detail"]) == ("command", "touch launched")
    assert midwatch("gates", json=True) == [gate]
    eventually(lambda: state_of(stack, run) == ["paused"])
    assert client.runs.wait(run, timeout=4.5)["status"] == "waiting"

    midwatch("gates", "allow", gate["id"])
    record = client.runs.wait(run)
    assert (record["status"], record["files"]["added"]) == ("succeeded", 2)
    assert Decimal(record["usage"]["sandbox_seconds"]) < 4
    with pytest.raises(Conflict, match="said allow"):
        client.gates.deny(gate["id"])
    assert ("key", "gate.allowed") in audit_of(client, run, "gate.")


def test_a_gate_is_denied_by_policy_by_an_update_or_by_silence(midwatch, stack):
    client = midwatch.client
    keys = {"gates": GATED, "retries": 2}
    by_policy = client.runs.start(midwatch.task(command="rm -rf /workspace", **keys))
    by_update = client.runs.start(midwatch.task(command="touch launched", **keys))
    by_silence = client.runs.start(
        midwatch.task(command="touch launched", gate_timeout="2s", **keys)
    )

    gate_of(client, by_update["id"])
    with pytest.raises(WorkflowUpdateFailedError) as caught:
        update(stack, by_update, "decide", {"decision": "yes"})
    assert "type it like" in caught.value.cause.message
    assert update(stack, by_update, "decide", {"decision": "deny"})["decided_by"] == "temporal"

    for started, who in (
        (by_policy, "policy"),
        (by_update, "temporal"),
        (by_silence, "gate_timeout"),
    ):
        record = client.runs.wait(started["id"])
        assert (record["reason"], record["exit_code"], record["attempts"]) == (
            "gate_denied",
            126,
            1,
        )
        assert ("not allowed in time" in record["message"]) == (started is by_silence)
        assert who.encode() in client.runs.logs(record["id"])
        assert audit_of(client, record["id"], "gate.denied") == [(who, "gate.denied")]
    assert client.gates.list() == []
    midwatch("wait", by_policy["id"], code=126)


def test_a_bulk_delete_is_held_before_it_is_committed(midwatch, stack):
    client = midwatch.client
    midwatch("run", "--approve", "--", "bash", "-c", "for n in {1..30}; do echo $n > $n; done")
    task = midwatch.task(command="rm {1..25}")
    for decide, status, left in (("deny", "failed", 30), ("allow", "succeeded", 5)):
        run = client.runs.start(task)["id"]
        gate = gate_of(client, run)
        assert (gate["kind"], gate["detail"][:8]) == ("bulk_delete", "25 files")
        eventually(lambda run=run: containers_of(stack, run) == [])
        assert len(midwatch("files", "ls", json=True)) == 30
        midwatch("gates", decide, gate["id"])
        assert client.runs.wait(run)["status"] == status
        assert len(midwatch("files", "ls", json=True)) == left


def test_pause_freezes_the_job_until_it_is_resumed_or_its_time_is_up(midwatch, stack):
    client = midwatch.client
    task = midwatch.task(command="while :; do echo tick; sleep 0.05; done", gate_timeout="6s")
    record = client.runs.start(task)
    run = record["id"]
    printed(client, run, "tick")

    assert update(stack, record, "pause") == {"status": "paused"}
    eventually(lambda: state_of(stack, run) == ["paused"])
    assert midwatch("resume", run, json=True)["status"] == "running"
    size = len(client.runs.logs(run))
    eventually(lambda: len(client.runs.logs(run)) > size + 50)

    assert midwatch("pause", run, json=True)["status"] == "paused"
    record = client.runs.wait(run)
    assert (record["status"], record["reason"]) == ("failed", "gate_denied")
    assert attempts_of(stack, run)[0].held_ms > 0
    assert containers_of(stack, run) == []
    assert "already over" in midwatch("resume", run, code=1).stderr


def test_no_request_after_restrict_uses_what_was_withdrawn(midwatch, stack, upstreams):
    client, cut, kept = midwatch.client, upstreams.host().serve(), upstreams.host().serve()
    client.secrets.set("KEY", "real-value-of-the-key", hosts=[kept.name])
    keyed = f'curl -s -H "X-Key: $KEY" {kept.url}/keyed'
    loop = f"while :; do curl -s {cut.url} {kept.url}/plain; {keyed}; done"
    record = client.runs.start(
        midwatch.task(command=loop, allow=[cut.name, kept.name], secrets=["KEY"])
    )

    def count(target):
        return sum(request.target == target for request in kept.requests)

    eventually(lambda: count("/keyed"))
    midwatch("restrict", record["id"], "--deny", cut.name)
    assert update(stack, record, "restrict", {"revoke": ["KEY"]}) == {
        "deny": [cut.name],
        "revoke": ["KEY"],
    }
    before, plain = (len(cut.requests), count("/keyed")), count("/plain")
    eventually(lambda: count("/plain") > plain + 2)
    assert (len(cut.requests), count("/keyed")) == before
    narrowed = midwatch("restrict", record["id"], "--revoke", "KEY", "--budget", "1.5", json=True)
    assert (narrowed["revoke"], Decimal(narrowed["budget"])) == (["KEY"], Decimal("1.5"))
    restricted = audit_of(client, record["id"], "run.restricted")
    assert [who for who, _ in restricted] == ["key", "temporal", "key"]
    midwatch("cancel", record["id"])
