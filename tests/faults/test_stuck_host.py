"""A host whose services hang goes on reporting, and its runs can still be cancelled."""

import signal
from contextlib import contextmanager

from tests.support import eventually
from tests.support.heartbeats import host_of
from tests.support.runs import attempts_of, containers_of


@contextmanager
def hanging(stack, part):
    stack.kill(part, signal.SIGSTOP)
    try:
        yield
    finally:
        stack.kill(part, signal.SIGCONT)


def test_while_dockerd_hangs_the_heartbeat_says_so_and_no_run_is_placed(stack, midwatch):
    client, task = midwatch.client, midwatch.task(command="true")
    with hanging(stack, "docker"):
        eventually(lambda: "dockerd has not answered" in (host_of(stack).fault or ""), timeout=30)
        run, seen = client.runs.start(task)["id"], host_of(stack).seen_at
        eventually(lambda: host_of(stack).seen_at > seen, timeout=15)
        assert attempts_of(stack, run) == []
    record = client.runs.wait(run)
    assert (record["status"], record["attempts"], host_of(stack).fault) == ("succeeded", 1, None)


def test_cancel_does_not_wait_for_files_that_are_being_copied_in(stack, midwatch):
    client, task = midwatch.client, midwatch.task(command="true")
    client.files.write("data", b"data")
    client.runs.wait(client.runs.start(task)["id"])  # The worker now has the tenant's key.
    with hanging(stack, "s3"):
        run = client.runs.start(task)["id"]
        eventually(lambda: any("provision" in row.steps for row in attempts_of(stack, run)))
        seen = host_of(stack).seen_at
        eventually(lambda: host_of(stack).seen_at > seen)
        client.runs.cancel(run)
        record = client.runs.wait(run, timeout=30)
    assert (record["status"], record["started_at"]) == ("cancelled", None)
    assert containers_of(stack, run) == []
