"""Nothing unapproved runs, however it is started."""

from contextlib import closing

import pytest
from temporalio.client import WorkflowFailureError

from midwatch import Conflict, Forbidden, Invalid, OverLimit
from tests.support import eventually
from tests.support.runs import attempts_of, bills_of, containers_of, printed


def assert_refused(stack, record):
    assert (record["status"], record["reason"]) == ("refused", "not_approved")
    assert f"midwatch approve {record['task']}" in record["message"]
    assert (attempts_of(stack, record["id"]), bills_of(stack, record["id"])) == ([], [])


def test_an_unapproved_task_is_refused_however_it_is_started(midwatch, stack):
    client = midwatch.client
    midwatch.task("first", command="true")
    client.tasks.apply(
        {
            "new": {"command": "true", "schedule": "0 3 1 1 *", "timezone": "UTC"},
            "follower": {"command": "true", "after": "first"},
        }
    )
    assert_refused(stack, midwatch("run", "new", json=True, code=125))
    assert_refused(stack, midwatch("run", "--", "true", json=True, code=125))
    assert_refused(stack, client.runs.wait(client.runs.start("new")["id"]))

    workflow_input = {"tenant": midwatch.tenant, "task": "new"}
    with pytest.raises(WorkflowFailureError) as caught:
        stack.ctx.temporal.call(
            lambda c: c.execute_workflow(
                "RunTask", workflow_input, id=midwatch.tenant, task_queue="midwatch"
            )
        )
    assert_refused(stack, caught.value.cause.details[0])

    schedule_id = f"midwatch:{midwatch.tenant}:new"
    stack.ctx.temporal.call(lambda c: c.get_schedule_handle(schedule_id).trigger())
    eventually(lambda: len(client.runs.list(task="new", status="refused")) == 4)
    assert_refused(stack, client.runs.list(task="new")[0])

    midwatch("run", "first")
    [follower] = client.runs.list(task="follower")
    assert_refused(stack, client.runs.wait(follower["id"]))


def test_the_approved_revision_runs_while_a_new_one_waits(midwatch):
    (midwatch.folder / "skill").mkdir()
    script = midwatch.folder / "skill" / "say.sh"
    script.write_text("echo old")
    midwatch.task("say", skill="skill", command="sh /skill/say.sh")
    script.write_text("echo new")
    [task] = midwatch("apply", "say.yaml", json=True)
    assert task["digest"] != task["approved_digest"]

    done = midwatch("run", "say")
    assert done.stdout == "old\n"
    assert "midwatch review say" in done.stderr
    [record] = midwatch.client.runs.list()
    assert (record["digest"], record["pending_digest"]) == (task["approved_digest"], task["digest"])
    assert "a change waits" in midwatch("tasks").stdout
    assert "a change waits" in midwatch("runs").stdout

    for stale in (task["approved_digest"], task["digest"][:20], ""):
        with pytest.raises(Conflict):
            midwatch.client.tasks.approve("say", stale)
    midwatch("approve", "say", "--digest", task["digest"])
    assert midwatch("run", "say").stdout == "new\n"


def test_revoke_stops_a_live_run_and_a_retry_that_waits(midwatch, stack):
    client = midwatch.client
    task = midwatch.task(command="echo up; touch made; eval $THEN", params={"THEN": ""}, retries=5)
    live = client.runs.start(task, {"THEN": "sleep 900"})["id"]
    failing = client.runs.start(task, {"THEN": "false"})["id"]
    printed(client, live, "up")
    eventually(lambda: client.runs.get(failing)["warnings"])

    midwatch("revoke", task)
    for run in (live, failing):
        record = client.runs.wait(run)
        assert (record["status"], record["reason"], record["version"]) == (
            "cancelled",
            "revoked",
            None,
        )
        assert containers_of(stack, run) == []
    assert_refused(stack, midwatch("run", task, json=True, code=125))


def test_a_developer_cannot_approve_not_even_a_one_off(midwatch, stack):
    with closing(stack.cli_for("developer", midwatch.tenant)) as developer:
        [task] = developer.client.tasks.apply({"mine": {"command": "true"}})
        with pytest.raises(Forbidden):
            developer.client.tasks.approve("mine", task["digest"])
        assert "may not approve" in developer("run", "--approve", "--", "true", code=125).stderr
        midwatch("run", "--approve", "--", "true")
        assert_refused(stack, developer("run", "--", "true", json=True, code=125))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"after": "nowhere"}, Invalid, "which is not a task"),
        ({"after": "bad"}, Invalid, "cycle"),
        ({"memory": "9GiB"}, OverLimit, "max_memory of 8GiB"),
        ({"allow": ["ftp://a.test"]}, Invalid, "Task bad: "),
    ],
)
def test_apply_is_all_or_none(midwatch, bad, error, message):
    with pytest.raises(error, match=message):
        midwatch.client.tasks.apply(
            {"good": {"command": "true"}, "bad": {"command": "true", **bad}}
        )
    assert midwatch.client.tasks.list() == []
