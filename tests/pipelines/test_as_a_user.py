"""Pipelines and triggers on the real stack, from the command line and from Temporal."""

import hashlib
import json
import shutil
from datetime import UTC, datetime

from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy

from tests.runs.test_temporal import failure, start
from tests.support import eventually, web
from tests.support.runs import workflow


def test_the_three_source_example_fails_resumes_and_backfills(midwatch, stack, upstreams):
    down = {"/refunds?day=2024-03-02"}
    source = upstreams.host()
    source.serve(
        lambda asked: (503, {}, "down") if asked.target in down else "shop,count\r\nnorth,7\r\n"
    )
    shutil.copytree("examples/three-sources", midwatch.folder, dirs_exist_ok=True)
    file = midwatch.folder / "midwatch.yaml"
    file.write_text(file.read_text().replace("data.example.com", source.name))
    for task in midwatch("apply", json=True):
        midwatch.client.tasks.approve(task["name"], task["digest"])

    skipped = midwatch("run", "report", "--pipeline", "--for", "2024-03-02", json=True, code=125)
    [failed] = midwatch.client.runs.list(status="failed")
    tree = midwatch("show", skipped["id"]).stdout.partition("Pipeline ")[2].splitlines()[1:]
    assert [" ".join(line.split()[:3]) for line in tree[-2:]] == [
        "└─ merge skipped",
        "└─ report skipped",
    ]
    assert tree[1].split() == ["fetch-refunds", "failed", "(exit_code)", failed["id"]]

    down.clear()
    midwatch("retry", failed["id"])
    [report] = eventually(
        lambda: midwatch.client.runs.list(task="report", status="succeeded"), timeout=90
    )
    assert midwatch.client.runs.logs(report["id"]) == (
        b"# Shops on 2024-03-02\n\n- north: 7 orders, 7 refunds, 7 visits\n"
    )
    assert (len(source.requests), report["scheduled_for"]) == (4, "2024-03-02T02:00:00.000000Z")

    async def search(client):
        query = f"MidwatchPipeline = '{report['pipeline']}'"
        return {found.id async for found in client.list_workflows(query)}

    ran = {record["workflow_id"] for record in midwatch.client.runs.list()} - {None}
    assert len(ran) == 6
    eventually(lambda: stack.ctx.temporal.call(search) == ran)

    days = ("backfill", "report", "--from", "2024-03-01", "--to", "2024-03-02")
    assert "1 of 2 due times would run" in midwatch(*days, "--dry-run").stdout
    [record] = midwatch(*days, json=True)
    assert (record["status"], record["scheduled_for"][:10]) == ("succeeded", "2024-03-01")
    assert midwatch(*days, json=True) == []


def test_a_developer_runs_past_days_from_temporal(midwatch, stack):
    command = 'echo "$MIDWATCH_DATE $MIDWATCH_SCHEDULED_FOR"'
    task = midwatch.task(command=command, schedule="0 0 * * *", timezone="Pacific/Kiritimati")
    follower = midwatch.task(command=command, after=task)
    typed = {"tenant": midwatch.tenant, "task": task, "for": "2024-03-02"}
    assert "write it like 2027-01-31" in failure(stack, start(stack, typed | {"for": "x"})).message
    workflow(stack, start(stack, typed), lambda handle: handle.result())

    span = datetime(2024, 2, 29, tzinfo=UTC), datetime(2024, 3, 3, tzinfo=UTC)
    asked = ScheduleBackfill(*span, ScheduleOverlapPolicy.BUFFER_ALL)
    schedule = f"midwatch:{midwatch.tenant}:{task}"
    stack.ctx.temporal.call(lambda client: client.get_schedule_handle(schedule).backfill(asked))
    runs = midwatch.client.runs
    eventually(lambda: len(runs.list(task=follower, status="succeeded")) == 3, timeout=120)
    assert sorted(runs.logs(record["id"]) for record in runs.list(task=follower)) == [
        b"2024-03-01 2024-02-29T10:00:00.000000Z\n",
        b"2024-03-02 2024-03-01T10:00:00.000000Z\n",
        b"2024-03-03 2024-03-02T10:00:00.000000Z\n",
    ]
    assert [record["trigger"] for record in runs.list(task=task)] == ["backfill"] * 2 + ["temporal"]


def test_events_reach_the_job_as_a_file_and_nowhere_else(midwatch, stack):
    command = 'cat "$MIDWATCH_EVENT_FILE"; sha256sum < "$MIDWATCH_EVENT_FILE"; env > env.txt'
    triggers = {"webhook": True, "files": ["inbox/"]}
    task, runs = midwatch.task(command=command, triggers=triggers), midwatch.client.runs
    assert "Outsiders who have its webhook secret" in midwatch("review", task).stdout
    hook, body = midwatch("webhook", task, json=True), b"rutabaga $(id) \xff\x00\r\n"
    bearer = {"Authorization": f"Bearer {hook['secret']}"}
    reply = web.post(hook["url"], content=body, headers=bearer)
    record = runs.wait(reply.json()["run"])
    assert (reply.status_code, record["status"], record["trigger"]) == (202, "succeeded", "webhook")
    assert runs.logs(record["id"]).startswith(body + hashlib.sha256(body).hexdigest().encode())
    workflow(stack, record, lambda handle: handle.result())
    events = workflow(stack, record, lambda handle: handle.fetch_history()).events
    assert b"rutabaga" not in b"".join(event.SerializeToString() for event in events)
    assert b"rutabaga" not in midwatch.client.files.read("env.txt")

    (midwatch.folder / "files/inbox").mkdir(parents=True)
    (midwatch.folder / "files/inbox/é.csv").write_text("1")
    midwatch("files", "push", "files")
    [started] = eventually(lambda: [run for run in runs.list() if run["trigger"] == "files"])
    assert runs.wait(started["id"])["status"] == "succeeded"
    event, _ = json.JSONDecoder().raw_decode(runs.logs(started["id"]).decode())
    assert event == {"version": 2, "paths": ["inbox/é.csv"]}
