"""Temporal loses its database, or Midwatch's own is restored from a backup."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

from temporalio.api.sdk.v1 import WorkflowMetadata

from midwatch import Client
from tests.support import eventually
from tests.support.runs import bills_of, containers_of, has_workflow, printed, workflow
from tests.support.stack import Stack

SLOW_AT_FIRST = '[ "$MIDWATCH_ATTEMPT" = 1 ] && echo up && sleep 900; true'


def test_no_run_is_lost_with_temporals_database(new_stack, tmp_path, request):
    stack = new_stack(host_slots=3)
    cli = stack.new_tenant(tmp_path)
    request.addfinalizer(cli.close)
    runs = cli.client.runs
    again, once, paused = (
        runs.start(cli.task(command=SLOW_AT_FIRST, at_most_once=flag))["id"]
        for flag in (False, True, False)
    )
    for run in (again, once, paused):
        printed(cli.client, run, "up")
    runs.pause(paused)
    quick = cli.task(command="true")
    yearly = cli.task(command="true", schedule="0 0 1 1 *", timezone="UTC")
    tomorrow = runs.start(quick, at=datetime.now(UTC) + timedelta(days=1))
    runs.start(quick)

    async def start_in_the_ui(client):
        typed = {"tenant": cli.tenant, "task": quick}
        await client.start_workflow("RunTask", typed, id="typed", task_queue="midwatch")
        await client.get_schedule_handle(f"midwatch:{cli.tenant}:{yearly}").trigger()

    stack.ctx.temporal.call(start_in_the_ui)
    eventually(lambda: len(runs.list(status="queued")) == 4)
    queued = {run["id"] for run in runs.list(status="queued")} - {tomorrow["id"]}

    shutil.rmtree(data := Path(stack.status["data_dirs"]["temporal"]))
    data.mkdir()
    stack.restart("temporal")

    def ending(run):
        record = runs.wait(run, timeout=180)
        assert containers_of(stack, run) == []
        return record["reason"] or record["status"], record["attempts"], len(bills_of(stack, run))

    assert [ending(run) for run in queued] == [("succeeded", 1, 1)] * 3
    assert ending(again) == ("succeeded", 2, 1)
    assert ending(once) == ("sandbox_lost", 1, 0)
    assert runs.get(paused)["status"] == "paused"
    runs.resume(paused)
    assert ending(paused) == ("succeeded", 2, 1)
    assert len(runs.list()) == 7

    eventually(lambda: has_workflow(stack, tomorrow))
    assert runs.get(tomorrow["id"])["status"] == "queued"
    workflow(stack, tomorrow, lambda handle: handle.terminate())
    assert ending(tomorrow["id"]) == ("terminated", 0, 0)


def test_a_restore_does_not_repeat_runs_that_temporal_saw_end(
    new_stack, temporal, dockerd, tmp_path, request
):
    old = new_stack(host_slots=1, **temporal.settings)
    cli = old.new_tenant(tmp_path)
    request.addfinalizer(cli.close)
    runs = cli.client.runs
    running = runs.start(cli.task(command="echo up; sleep 900"))["id"]
    printed(cli.client, running, "up")
    queued = runs.start(cli.task(command="true"))
    eventually(lambda: "slot" in details(old, queued))
    old.cli("backup", tmp_path / "backup")
    runs.cancel(running)
    workflow(old, queued, lambda handle: handle.result())
    old.down()

    borrowed = {"docker_host": dockerd.docker_host, "base_image": dockerd.base_image}
    new = Stack(tmp_path / "restored", pool_size=0, **borrowed, **temporal.settings)
    new.home.mkdir()
    new.cli("restore", tmp_path / "backup", "--master-key", old.home / "master.key")
    with new, Client(new.status["api_url"], cli.env["MIDWATCH_API_KEY"]) as client:
        for run, ended in ((running, "cancelled"), (queued["id"], "succeeded")):
            record = client.runs.wait(run, timeout=120)
            assert record["message"].startswith(f"It ended ({ended}) after the restored backup")
            assert bills_of(new, run) == []
        assert record["started_at"] is None


def details(stack, record):
    """What the UI shows of the run's workflow."""
    query = "__temporal_workflow_metadata"
    shown = workflow(stack, record, lambda h: h.query(query, result_type=WorkflowMetadata))
    return shown.current_details
