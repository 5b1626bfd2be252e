"""What a job does, and what its owner then sees."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from tests.support import eventually
from tests.support.runs import attempts_of, bills_of, containers_of, printed, workflow


def once(midwatch, command, *options, **how):
    return midwatch("run", "--approve", *options, "--", "bash", "-c", command, **how)


def test_run_streams_both_outputs_apart_and_exits_with_the_jobs_code(midwatch):
    done = once(midwatch, r"printf 'out\377\0'; printf err >&2; exit 137", code=137, text=False)
    assert done.stdout == b"out\xff\0"
    assert done.stderr.startswith(b"err")
    [record] = midwatch("runs", json=True)
    assert (record["status"], record["reason"], record["exit_code"]) == ("failed", "exit_code", 137)
    assert sorted(midwatch("logs", record["id"], text=False).stdout) == sorted(b"out\xff\0err")
    assert midwatch("wait", record["id"], json=True, code=137) == record
    assert "exited with 137" in midwatch("show", record["id"]).stdout
    assert midwatch("tasks", json=True) == []


def test_a_background_process_does_not_keep_the_run_alive(midwatch, stack):
    record = once(midwatch, "sleep 900 & echo ready", json=True)
    assert (record["status"], record["version"]) == ("succeeded", None)
    assert midwatch.client.runs.logs(record["id"]) == b"ready\n"
    assert containers_of(stack, record["id"]) == []


def test_a_long_log_is_whole_and_the_history_holds_only_its_tail(midwatch, stack):
    record = once(midwatch, "seq 1 3000000", json=True)
    expected = b"".join(b"%d\n" % n for n in range(1, 3_000_001))
    assert midwatch("logs", record["id"], text=False).stdout == expected
    tail = midwatch.client.runs.output(record["id"], offset=-12)
    assert b"".join(output.data for output in tail) == b"999\n3000000\n"
    history = workflow(stack, record, lambda handle: handle.fetch_history())
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"3000000" in stored
    assert stored.count(b"\\n299") * len(b"2999999\n") <= 2048


def test_a_job_that_ignores_sigterm_is_killed_at_its_timeout(midwatch):
    command = "echo so far; echo half > half.txt; trap '' TERM; sleep 900"
    record = once(midwatch, command, "--timeout", "3s", json=True, code=124)
    assert (record["status"], record["reason"], record["version"]) == ("failed", "timeout", None)
    assert record["usage"]["sandbox_seconds"] == "3.000"
    assert midwatch.client.runs.logs(record["id"]) == b"so far\n"
    midwatch("files", "pull", "left", "--run", record["id"])
    assert (midwatch.folder / "left/half.txt").read_text() == "half\n"


def test_running_out_of_memory_is_told_from_an_exit_code(midwatch):
    command = "python3 -c 'print(len(b\"x\" * 2**30))'"
    record = once(midwatch, command, "--memory", "256MiB", json=True, code=125)
    assert (record["reason"], record["attempts"]) == ("out_of_memory", 1)
    assert "256MiB" in record["message"]


def test_tmp_is_not_in_memory(midwatch):
    assert (
        once(midwatch, "head -c 600M /dev/zero > /tmp/big && wc -c < /tmp/big").stdout
        == "629145600\n"
    )


def test_a_command_that_does_not_exist_is_named(midwatch):
    assert "no-such-tool" in midwatch("run", "--approve", "--", "no-such-tool", code=127).stderr


def test_a_failure_within_a_pipeline_fails_the_run(midwatch):
    record = midwatch("run", midwatch.task(command="false | gzip > dump.gz"), json=True, code=1)
    assert (record["reason"], record["version"]) == ("exit_code", None)


def test_the_job_is_told_about_its_run_and_only_declared_params_can_be_set(midwatch):
    task = midwatch.task(
        command="jq -n --arg cwd $(pwd) 'env + {$cwd}'",
        env={"LEVEL": "007"},
        params={"REGION": "eu", "MODE": "full"},
        timezone="Pacific/Kiritimati",
    )
    record = midwatch("run", task, "--param", "REGION=a=$(b) c", json=True)
    seen = json.loads(midwatch.client.runs.logs(record["id"]))
    day = datetime.fromisoformat(record["queued_at"]).astimezone(ZoneInfo("Pacific/Kiritimati"))
    expected = {
        "cwd": "/workspace",
        "LEVEL": "007",
        "REGION": "a=$(b) c",
        "MODE": "full",
        "TZ": "Pacific/Kiritimati",
        "MIDWATCH_RUN_ID": record["id"],
        "MIDWATCH_ATTEMPT": "1",
        "MIDWATCH_DATE": day.date().isoformat(),
    }
    assert {name: seen[name] for name in expected} == expected
    refusal = midwatch("run", task, "--param", "LD_PRELOAD=/x.so", code=125).stderr
    assert "no parameter 'LD_PRELOAD' (it has" in refusal


def test_the_same_id_never_starts_a_second_run(midwatch):
    task, other = midwatch.task(command="true"), midwatch.task(command="false")
    first = midwatch("run", task, "--id", "night 1", json=True)
    assert midwatch("run", task, "--id", "night 1", json=True) == first
    assert "choose another id" in midwatch("run", other, "--id", "night 1", code=125).stderr
    assert len(midwatch("runs", json=True)) == 1


def test_run_at_waits_for_its_time_and_can_be_cancelled_before_it(midwatch, stack):
    task = midwatch.task(command="echo $MIDWATCH_SCHEDULED_FOR")
    tomorrow = midwatch("run", task, "--at", "24h", "--detach", json=True)
    soon = midwatch.client.runs.start(task, at=datetime.now(UTC) + timedelta(seconds=2))
    record = midwatch.client.runs.wait(soon["id"])
    assert record["started_at"] > record["scheduled_for"] == soon["scheduled_for"]
    assert midwatch.client.runs.logs(soon["id"]).decode().strip() == record["scheduled_for"]

    assert midwatch.client.runs.get(tomorrow["id"])["status"] == "queued"
    assert midwatch("cancel", tomorrow["id"], json=True)["status"] == "cancelled"
    eventually(lambda: workflow(stack, tomorrow, lambda handle: handle.describe()).close_time)
    assert bills_of(stack, tomorrow["id"]) == []
    assert "in the past" in midwatch("run", task, "--at", "2020-01-01T00:00Z", code=125).stderr


def test_cancel_does_not_wait_for_files_that_take_minutes_to_store(midwatch, stack):
    task = midwatch.task(command="truncate -s 4G {1..12}")
    run = midwatch.client.runs.start(task)["id"]
    eventually(lambda: any("execute" in row.steps for row in attempts_of(stack, run)))
    record = midwatch("cancel", run, json=True)
    assert (record["status"], record["version"]) == ("cancelled", None)
    assert "stopped before its files were stored" in record["warnings"][0]
    assert containers_of(stack, run) == []


def test_cancel_frees_the_slot_and_only_a_run_that_started_is_counted(stack, tmp_path):
    midwatch = stack.new_tenant(tmp_path, tier="free")
    with midwatch.client as client:
        task = midwatch.task(command="trap 'echo bye; exit 0' TERM; echo up; sleep 900 & wait")
        running = client.runs.start(task)["id"]
        printed(client, running, "up")
        waiting, last = (client.runs.start(task)["id"] for _ in range(2))
        assert midwatch("cancel", waiting, json=True)["started_at"] is None
        assert client.runs.get(last)["status"] == "queued"

        record = midwatch("cancel", running, json=True)
        assert (record["status"], record["reason"]) == ("cancelled", None)
        assert Decimal(record["usage"]["sandbox_seconds"]) > 0
        assert client.runs.logs(running) == b"up\nbye\n"
        printed(client, last, "up")
        midwatch("cancel", last)
    assert [len(bills_of(stack, run)) for run in (running, waiting, last)] == [1, 0, 1]


def test_a_task_whose_secret_is_not_set_is_refused_with_the_remedy(midwatch):
    record = midwatch(
        "run", midwatch.task(command="true", secrets=["NEVER_SET"]), json=True, code=125
    )
    assert (record["status"], record["started_at"]) == ("refused", None)
    assert "midwatch secret set NEVER_SET" in record["message"]


@pytest.mark.parametrize(
    "words", [["a", "b"], ["a", "--allow", "example.test"], ["--param", "x", "a"]]
)
def test_wrong_usage_of_run_exits_with_2(midwatch, words):
    assert midwatch("run", *words, code=2).stdout == ""
