"""Fills a new home through the CLI and `Client`, backs it up, and writes down what they answer.

A release's own Python runs this file, so it imports nothing from `tests`. It works in the current
folder, and `MIDWATCH_HOME` names the home. Every secret here is made up.
"""

import hashlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from pathlib import Path

from midwatch import Client

HOST = "api.sample.test"
SECRET = "made-up-token-4f7a1c9e2b6d8035"

# No task notifies, and the schedule is not due in the month of the recording. So the records that
# the schedule adds as time passes send no message and change no recorded usage.
TASKS = f"""\
x-quiet: &quiet
  notify: []
tasks:
  report:
    <<: *quiet
    skill: ./report
    command: sh /skill/report.sh
    write: [out/]
    params: {{TITLE: Report}}
  publish:
    <<: *quiet
    command: cat out/report.txt
    after: report
  broken:
    <<: *quiet
    command: echo starting; echo 'no input' >&2; exit 3
  fetch:
    <<: *quiet
    command: 'curl -fsS -H "Authorization: Bearer $SAMPLE_TOKEN" https://{HOST}/'
    allow: [{HOST}]
    secrets: [SAMPLE_TOKEN]
  yearly:
    <<: *quiet
    command: "true"
    workspace: yearly
    schedule: 0 3 15 {(datetime.now(UTC).month + 5) % 12 + 1} *
    timezone: Europe/Berlin
    memory: 256MiB
    timeout: 90s
    budget: 2.50
    gates: {{install: ask}}
"""


def ask(client, call, arguments):
    """The result of a method such as `runs.get`, as JSON. Bytes are given as their hash."""
    result = attrgetter(call)(client)(**arguments)
    if isinstance(result, bytes):
        return hashlib.sha256(result).hexdigest()
    return list(result) if isinstance(result, Iterator) else result


def midwatch(*words):
    program = Path(sys.executable).with_name("midwatch")
    return json.loads(subprocess.check_output([program, *words, "--json"]))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def add_files(client):
    write("files/notes.txt", "first\n")
    write("files/draft.txt", "deleted in the second version\n")
    write("files/data.bin", hashlib.shake_128().digest(4096))
    write("files/Grüße/日本語.txt", "こんにちは\n")
    Path("files/latest").symlink_to("notes.txt")
    client.files.push("files")
    write("files/notes.txt", "first\nsecond\n")
    Path("files/draft.txt").unlink()
    client.files.push("files", delete=True)


def add_tasks_and_runs(client):
    client.secrets.set("SAMPLE_TOKEN", SECRET, hosts=[HOST])
    client.secrets.set("OTHER_TOKEN", SECRET[::-1], hosts=["*.sample.test"], places=["query"])
    write("project/midwatch.yaml", TASKS)
    write("project/report/report.sh", 'mkdir -p out; echo "$TITLE" | tee out/report.txt\n')
    for task in client.tasks.apply("project/midwatch.yaml"):
        client.tasks.approve(task["name"], task["digest"])
    run(client, "report", "succeeded", TITLE="Übersicht")
    [follower] = client.runs.list(task="publish")
    assert client.runs.wait(follower["id"])["status"] == "succeeded"
    run(client, "broken", "failed")
    # This revision of `broken` stays pending.
    write("project/midwatch.yaml", TASKS.replace("exit 3", "exit 0"))
    client.tasks.apply("project/midwatch.yaml")


def run(client, task, status, **params):
    record = client.runs.wait(client.runs.start(task, params)["id"])
    assert record["status"] == status, record


def fill(operator):
    """Gives a key for each user, and the waiting run."""
    add_files(operator)
    add_tasks_and_runs(operator)
    operator.channels.add("hook", f"jsons://{HOST}/hook")
    operator.tenants.create("acme", "pro", "customer-1")
    acme = operator.for_tenant("acme")
    acme.files.write("orders.csv", b"id,total\n1,9.50\n", workspace="shop")
    [task] = acme.tasks.apply({"count": {"command": "wc -l orders.csv", "workspace": "shop"}})
    acme.tasks.approve("count", task["digest"])
    run(acme, "count", "succeeded")
    acme.keys.revoke(acme.keys.create("developer", "revoked")["id"])
    keys = {"default": operator.keys.create("operator"), "acme": acme.keys.create("owner")}
    # Ten years is the most that `--at` takes.
    at = datetime.now(UTC) + timedelta(days=3650)
    waiting = midwatch("run", "report", "--detach", "--at", f"{at:%Y-%m-%dT%H:%M:%SZ}")
    return {tenant: made["key"] for tenant, made in keys.items()}, waiting


def calls(client, *, operator):
    """Each reading call to record, with its arguments."""
    month = f"{datetime.now(UTC):%Y-%m}"
    for area in ("tasks", "runs", "secrets", "channels", "keys"):
        yield f"{area}.list", {}
    yield "audit.entries", {}
    for by in ("month", "day", "task"):
        yield "usage.list", {"month": month, "by": by}
    if operator:
        yield "tenants.list", {}
        yield "keys.list", {"spanning": True}
        yield "usage.events", {}
    for task in client.tasks.list():
        yield "reviews.get", {"task": task["name"]}
    for record in client.runs.list():
        yield "runs.logs", {"run": record["id"]}
    yield "files.workspaces", {}
    for workspace in client.files.workspaces():
        where = {"workspace": workspace["name"]}
        yield "files.log", where
        for version in client.files.log(**where):
            when = where | {"version": version["version"]}
            yield "files.ls", when
            for file in client.files.ls(**when):
                if file["kind"] == "file":
                    yield "files.read", when | {"path": file["path"]}


def commands(run_id):
    """Commands whose JSON is the CLI's own, and so is not in the OpenAPI document."""
    return [
        ["status"],
        ["console"],
        ["init", "starter"],
        ["logs", run_id],
        ["files", "cat", "notes.txt"],
        ["backup", "backup"],
    ]


def main():
    midwatch("up", "--detach")
    with Client() as operator:
        keys, waiting = fill(operator)
    # A worker that starts enters the day's storage in the ledger. Else the tests' worker would.
    midwatch("down")
    midwatch("up", "--detach")
    answers, heads = [], {}
    for key in keys.values():
        with Client(key=key) as client:
            wait_until(lambda: client.usage.list()[0]["peak_storage_bytes"])
            wait_until(lambda: client.audit.verify()["anchored"])
    for tenant, key in keys.items():
        with Client(key=key) as client:
            heads[tenant] = client.audit.verify()["head"]
            for call, arguments in calls(client, operator=tenant == "default"):
                asked = {"tenant": tenant, "call": call, "arguments": arguments}
                answers.append(asked | {"answer": ask(client, call, arguments)})
    run_id = midwatch("runs", "--task", "broken")[0]["id"]
    recorded = {
        "keys": keys,
        "audit_heads": heads,
        "waiting": waiting,
        "commands": [{"words": words, "fields": [*midwatch(*words)]} for words in commands(run_id)],
        "answers": answers,
    }
    write("answers.json", json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    try:
        main()
    finally:
        midwatch("down")
