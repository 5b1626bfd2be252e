import json
import re

import sqlalchemy as sa

from midwatch.model.reports.audit_text import describe_entry
from midwatch.records.audit import audit
from tests.support import eventually


def test_a_run_is_described_in_order_and_the_audit_log_holds_no_secret(midwatch, upstreams):
    host, value = upstreams.host().serve(), "real-value-7c1f0b9e2d"
    midwatch.client.secrets.set("API_KEY", value, hosts=[host.name])
    command = (
        f'seq 31330 31339 | curl -sH "X-Key: $API_KEY" --data-binary @- {host.url}/v1 > out.txt\n'
        "curl -s https://unlisted.test/; cat $MIDWATCH_TOKEN_FILE"
    )
    task = midwatch.task(command=command, allow=[host.name], secrets=["API_KEY"])
    record = midwatch("run", task, json=True)
    token = midwatch("logs", record["id"]).stdout.split()[-1][-40:]

    text = midwatch("audit", "--run", record["id"]).stdout
    in_order = [
        rf"Started revision \w+ of {task} on request; key:\w+ had approved it",
        "a fresh sandbox",
        "Issued the token",
        f"Sent POST {host.url}/v1 with API_KEY, allowed by the rule {host.name}; .* 200",
        "Was refused GET https://unlisted.test/",
        "destroyed the sandbox",
        "Saved version 1 of default: added out.txt",
        "The run succeeded",
    ]
    assert re.search(".*".join(in_order), text, re.S), text
    assert "Ran seq" in text
    assert "opened /workspace/out.txt for writing" in text

    export = midwatch("audit", "--jsonl").stdout
    entries = [json.loads(line) for line in export.splitlines()]
    assert [entry["seq"] for entry in entries] == list(range(1, len(entries) + 1))
    assert [
        entry["kind"] for entry in entries if describe_entry(entry).startswith(entry["kind"])
    ] == []
    assert host.requests[0].headers["X-Key"] == value
    for private in (value, token, "31334\\n31335", midwatch.env["MIDWATCH_API_KEY"]):
        assert private not in export
    eventually(lambda: midwatch.client.audit.verify()["anchored"] == len(entries), timeout=90)


def test_verify_exits_1_and_names_the_entry(ctx, tenant, owner):
    owner.client.tasks.apply({"job": {"command": "true"}})
    [entry] = owner("audit", "--kind", "task", "--since", "1h", "--after", "1", json=True)
    assert list(entry) == ["seq", "time", "actor", "run", "kind", "detail"]
    head = owner("audit", "verify").stdout.split()[-1]
    assert owner("audit", "verify", "--head", head, json=True)["ok"]

    with ctx.db.write(tenant.id) as tx:
        tx.execute(sa.update(audit).filter_by(seq=entry["seq"]).values(actor="eve\x1b[2J"))
    assert f"Entry {entry['seq']} was altered" in owner("audit", "verify", code=1).stdout
    assert "eve\\x1b[2J" in owner("audit").stdout


def test_approvals_and_changes_of_secrets_and_keys_are_in_the_audit_log(owner):
    client = owner.client
    [before] = list(client.audit.entries())[-1:]
    client.tasks.revoke(owner.task(command="true"))
    client.secrets.set("API_KEY", "real-value-7c1f0b9e2d", hosts=["api.test"])
    owner("secret", "rm", "API_KEY")
    owner("key", "revoke", owner("key", "create", "--role", "developer", json=True)["id"])

    entries = owner("audit", "--after", before["seq"], json=True)
    assert [entry["kind"] for entry in entries] == [
        *("task.applied", "task.approved", "task.revoked"),
        *("secret.set", "secret.removed", "key.created", "key.revoked"),
    ]
    assert {entry["actor"] for entry in entries} == {f"key:{before['detail']['key']}"}
