"""Another attempt, and runs that follow other runs."""

from datetime import timedelta

from midwatch.sandbox.engine import connect
from tests.support import eventually
from tests.support.runs import attempts_of, bills_of, containers_of, printed


def kill_sandbox(stack, run, signal="KILL"):
    [container] = containers_of(stack, run)
    with connect(stack.settings) as docker:
        docker.kill(container["Id"], signal)


def test_each_attempt_starts_afresh_from_the_committed_files(midwatch, stack):
    command = 'ls /tmp/m m 2>&- || echo clean; touch /tmp/m m; test "$MIDWATCH_ATTEMPT" = 2'
    done = midwatch("run", midwatch.task(command=command, retries=3))
    assert done.stdout == "clean\nclean\n"
    [record] = midwatch("runs", json=True)
    assert (record["status"], record["attempts"], record["version"]) == ("succeeded", 2, 1)
    first, second = attempts_of(stack, record["id"])
    assert first.sandbox_id != second.sandbox_id
    assert second.started_at - first.ended_at >= timedelta(seconds=5)
    [bill] = bills_of(stack, record["id"])
    assert bill["data"]["sandbox_seconds"] == record["usage"]["sandbox_seconds"]


def test_a_lost_sandbox_is_run_again_with_no_retries_and_is_not_billed(midwatch, stack):
    task = midwatch.task(command='echo up; test "$MIDWATCH_ATTEMPT" = 2 || sleep 900')
    run = midwatch.client.runs.start(task)["id"]
    printed(midwatch.client, run, "up")
    kill_sandbox(stack, run)
    record = midwatch.client.runs.wait(run)
    assert (record["status"], record["attempts"]) == ("succeeded", 2)
    lost, last = attempts_of(stack, run)
    assert lost.outcome.reason == "sandbox_lost"
    billed = (last.ended_at - last.started_at) // timedelta(milliseconds=1)
    assert record["usage"]["sandbox_seconds"] == f"{billed / 1000:.3f}"


def test_a_sandbox_that_crashes_under_its_job_earns_no_free_attempt(midwatch, stack):
    run = midwatch.client.runs.start(midwatch.task(command="echo up; sleep 900"))["id"]
    printed(midwatch.client, run, "up")
    kill_sandbox(stack, run, "INT")  # The agent exits with an error, as if the job had crashed it.
    record = midwatch.client.runs.wait(run)
    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "sandbox_lost", 1)
    assert len(bills_of(stack, run)) == 1


def test_at_most_once_leaves_a_lost_sandbox_lost(midwatch, stack):
    run = midwatch.client.runs.start(
        midwatch.task(command="echo up; sleep 900", at_most_once=True)
    )["id"]
    printed(midwatch.client, run, "up")
    kill_sandbox(stack, run)
    record = midwatch.client.runs.wait(run)
    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "sandbox_lost", 1)
    assert (bills_of(stack, run), containers_of(stack, run)) == ([], [])


def test_a_follower_sees_what_the_run_before_it_left_and_says_so_if_that_failed(midwatch):
    client = midwatch.client
    midwatch.task(
        "fetch", command='echo "$WORD" > word; test "$WORD" != bad', params={"WORD": "one"}
    )
    midwatch.task("report", command="cat word", after="fetch")
    midwatch.task("publish", command="true", after="report")

    midwatch("run", "fetch")
    [last] = eventually(lambda: client.runs.list(task="publish", status="succeeded"))
    [follower] = client.runs.list(task="report")
    assert (follower["trigger"], last["trigger"]) == ("after", "after")
    assert client.runs.logs(follower["id"]) == b"one\n"

    midwatch("run", "fetch", "--param", "WORD=bad", code=1)
    skipped = client.runs.list(status="skipped")
    assert {(r["task"], r["reason"]) for r in skipped} == {
        ("report", "upstream"),
        ("publish", "upstream"),
    }
    assert "report runs after fetch" in midwatch("tasks", "rm", "fetch", code=1).stderr
