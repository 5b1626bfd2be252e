"""A full disk: the reserve holds, the true cause is given, and every run ends with one record."""

import os
import signal
from contextlib import closing

import pytest

from midwatch.model.errors import Unavailable
from midwatch.model.units import GiB, MiB
from midwatch.service.admin import health
from tests.support import eventually
from tests.support.heartbeats import host_of
from tests.support.runs import attempts_of, bills_of, containers_of, printed, slots_taken
from tests.support.small_disk import small_disk, stack_on

RESERVE = 256 * MiB
# Allocates all that is free, in a few calls.
FILL = "for size in 2G 1G 512M 256M 128M 64M 32M 16M 8M; do fallocate -l $size $size || :; done"


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    with small_disk(tmp_path_factory.mktemp("small"), 4 * GiB) as disk:
        yield disk


@pytest.fixture(scope="module")
def stack(disk, dockerd):
    with stack_on(disk, dockerd, disk_reserve="256MiB", pool_size=0) as stack:
        yield stack


def ended(stack, client, run):
    record = client.runs.wait(run, timeout=120)
    eventually(lambda: containers_of(stack, run) == [])
    return record


def test_a_job_that_takes_the_whole_disk_at_once_is_stopped_and_pays(stack, midwatch, disk):
    client = midwatch.client
    until_told = "head -c 8M /dev/zero > /tmp/own; echo up; until [ -e go ]; do sleep 0.1; done"
    neighbour = client.runs.start(midwatch.task(command=until_told, sync="live"))["id"]
    printed(client, neighbour, "up")
    with disk.leaving(1 * GiB):
        run = client.runs.start(midwatch.task(command=f"{FILL}; sleep 900"))["id"]
        record = ended(stack, client, run)
        assert disk.free > RESERVE
    assert (record["status"], record["reason"], record["attempts"]) == ("failed", "platform", 1)
    assert record["message"].startswith("The host's disk was full")
    assert len(bills_of(stack, run)) == 1
    told = eventually(lambda: health.examine(stack.ctx).fault("hosts"))
    assert "reached `disk_reserve`" in told.finding.detail
    client.files.write("go", b"")
    record = ended(stack, client, neighbour)
    assert (record["status"], record["attempts"], slots_taken(stack)) == ("succeeded", 1, 0)


def test_asking_for_more_than_the_disk_has_leaves_the_reserve(stack, midwatch, disk):
    client = midwatch.client
    run = client.runs.start(midwatch.task(command="fallocate -l 100G big"))["id"]
    record = ended(stack, client, run)
    assert (record["status"], record["attempts"]) == ("failed", 1), record
    assert disk.free > RESERVE


def test_a_worker_that_starts_on_a_full_disk_makes_room(stack, midwatch, disk):
    client = midwatch.client
    task = midwatch.task(command=f"echo up; sleep 2; {FILL}; sleep 900")
    run = client.runs.start(task)["id"]
    printed(client, run, "up")
    stack.kill("worker", signal.SIGSTOP)
    try:
        eventually(lambda: disk.free < 16 * MiB)
    finally:
        stack.kill("worker")
    record = ended(stack, client, run)
    assert (record["reason"], record["attempts"]) == ("platform", 1)
    assert disk.free > RESERVE


def test_the_last_200_mib_are_the_platforms_fault_but_only_once(stack, midwatch, disk):
    client = midwatch.client
    task = midwatch.task(command="for n in $(seq 30); do fallocate -l 10M $n; done; sleep 900")
    with disk.leaving(RESERVE + 200 * MiB):
        run = client.runs.start(task)["id"]
        record = ended(stack, client, run)
    assert (record["reason"], record["attempts"]) == ("platform", 2)
    first, second = attempts_of(stack, run)
    assert first.outcome.message.startswith("The host's disk was full")
    billed = float(record["usage"]["sandbox_seconds"])
    assert billed == pytest.approx(second.worked(stack.ctx.now()).total_seconds(), abs=0.002)


def test_uploads_and_logs_stop_short_of_the_reserve(stack, midwatch, disk):
    client = midwatch.client
    with disk.leaving(RESERVE + 80 * MiB):
        with pytest.raises(Unavailable, match="down to its reserve"):
            client.files.write("large", os.urandom(100 * MiB))
        client.files.write("small", b"fits")
        run = client.runs.start(midwatch.task(command="head -c 100M /dev/urandom; echo end"))["id"]
        record = ended(stack, client, run)
        assert disk.free > RESERVE
    assert record["status"] == "succeeded"
    assert "disk was down to its reserve" in record["warnings"][0]
    assert b"".join(o.data for o in client.runs.output(run, offset=-4)) == b"end\n"


def test_at_the_reserve_runs_wait_and_files_can_be_deleted(stack, midwatch, disk, tmp_path):
    client, task = midwatch.client, midwatch.task(command="true")
    (files := tmp_path / "files").mkdir()
    (files / "old").write_text("old")
    client.files.push(files)
    with disk.leaving(RESERVE // 2):
        eventually(lambda: "disk_reserve" in (host_of(stack).fault or ""))
        run = client.runs.start(task)["id"]
        with pytest.raises(Unavailable, match="down to its reserve"):
            client.files.write("new", b"new")
        (files / "old").unlink()
        assert client.files.push(files, delete=True)["deleted"] == 1
        seen = host_of(stack).seen_at
        eventually(lambda: host_of(stack).seen_at > seen)
        assert client.runs.get(run)["status"] == "queued"
    assert ended(stack, client, run)["status"] == "succeeded"


def test_a_job_that_ends_while_nothing_can_be_written_is_billed_its_time(stack, tmp_path, disk):
    with closing(stack.new_tenant(tmp_path)) as midwatch:
        client = midwatch.client
        run = client.runs.start(midwatch.task(command="echo up; sleep 8; echo done"))["id"]
        printed(client, run, "up")
        with disk.leaving(0):
            began = stack.ctx.now()
            eventually(lambda: (stack.ctx.now() - began).total_seconds() > 12)
        record = ended(stack, client, run)
        assert (record["status"], record["attempts"]) == ("succeeded", 1)
        assert client.runs.logs(run) == b"up\ndone\n"
    assert 8 <= float(record["usage"]["sandbox_seconds"]) < 12
    assert len(bills_of(stack, run)) == 1
