"""A night on the real stack. Its schedules are set first, and fire while the other tests run."""

import json
from contextlib import closing
from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa

from midwatch.records import tenants
from midwatch.records.schedules import windows
from midwatch.service.schedules.temporal_schedules import schedule_id
from tests.support import eventually

MINUTE = timedelta(minutes=1)


def approved(cli, **tasks):
    (cli.folder / "midwatch.yaml").write_text(json.dumps({"tasks": tasks}))
    for task in cli("apply", json=True):
        cli.client.tasks.approve(task["name"], task["digest"])


def records(cli, task, **equal):
    """Oldest first."""
    found = cli.client.runs.list(task=task)
    wanted = [run for run in found if equal.items() <= run.items()]
    return sorted(wanted, key=lambda run: run["scheduled_for"] or "")


@pytest.fixture(scope="module", autouse=True)
def sleeper(stack, tmp_path_factory):
    with closing(stack.new_tenant(tmp_path_factory.mktemp("night"))) as cli:
        often = {"schedule": "* * * * *", "timezone": "Asia/Tokyo"}
        # Not so late in the minute that the next due time could come between the steps below.
        eventually(lambda: stack.ctx.now().second < 35)
        cli.latest = stack.ctx.now().replace(second=0, microsecond=0)
        approved(
            cli,
            tick={"command": "echo $MIDWATCH_SCHEDULED_FOR", **often},
            slow={"command": "sleep 500", **often},
            behind={"command": "true", **often},
        )
        with stack.ctx.db.read() as tx:
            tenant = tenants.find(tx, cli.tenant)
        with stack.ctx.db.write(tenant.id) as tx:
            as_if_down = sa.update(windows).filter_by(tenant_id=tenant.id, task="behind")
            tx.execute(as_if_down.values(cursor=cli.latest - 4 * MINUTE))
        slow = schedule_id(cli.tenant, "slow")
        stack.ctx.temporal.call(lambda client: client.get_schedule_handle(slow).trigger())
        yield cli
        for task in ("tick", "slow", "behind"):
            cli.client.tasks.remove(task)


def test_a_failure_a_denial_and_the_recovery_are_told_and_show_overnight(midwatch, upstreams):
    hook, other = upstreams.host().serve(), upstreams.host()
    midwatch("channel", "add", "ops", input=f"jsons://{hook.name}/hook\n")
    command = f"echo try $MIDWATCH_ATTEMPT; curl -s {other.url} >/dev/null; date > out; exit $CODE"
    approved(midwatch, report={"command": command, "params": {"CODE": "3"}, "retries": 1})

    def heard():
        return {(m := json.loads(request.body))["title"]: m["message"] for request in hook.requests}

    failed = midwatch("run", "report", json=True, code=3)
    message = eventually(lambda: heard().get("report failed"))
    assert "Reason: exit_code, after 2 attempts." in message
    assert f"/runs/{failed['id']}\n" in message
    assert message.endswith("| try 2")

    midwatch("run", "report", "--param", "CODE=0")
    eventually(lambda: "report recovered" in heard())
    assert list(heard()) == ["report failed", "report had 2 requests denied", "report recovered"]
    assert len(hook.requests) == 3
    [channel] = midwatch("channel", "ls", json=True)
    assert (channel["name"], channel["error"]) == ("ops", None)

    night = midwatch("overnight", json=True)
    assert night["total"]["statuses"] == {"failed": 1, "succeeded": 1}
    assert (night["total"]["files_added"], night["total"]["requests_denied"]) == (1, 3)
    assert "report  failed: exit code 3, 2 requests blocked" in midwatch("overnight").stdout
    assert (
        midwatch.client.schedules.overnight(datetime.fromisoformat(night["until"]))["tasks"] == []
    )


def test_an_imported_crontab_runs_and_its_schedule_is_paused_and_resumed(midwatch):
    crontab = "WHO=you\n@yearly false | cat; tee ~/note%Dear $WHO,%100\\%\n@yearly echo $WHO"
    imported = midwatch("schedule", "import", "-", "--timezone", "Asia/Tokyo", input=crontab)
    (midwatch.folder / "midwatch.yaml").write_text(imported.stdout)
    applied = midwatch("apply")
    assert "At 00:00 on January 1" in applied.stdout
    assert "-01-01 00:00 JST" in applied.stdout
    assert "no channel" in applied.stdout + applied.stderr

    midwatch.client.tasks.approve("false", midwatch.client.tasks.get("false")["digest"])
    assert midwatch("run", "false").stdout == "Dear $WHO,\n100%\n"
    assert midwatch("files", "cat", "note").stdout == "Dear $WHO,\n100%\n"

    assert midwatch("schedule", "pause", "false", json=True)["next_run"] is None
    night = midwatch.client.schedules.overnight()
    assert (night["paused_schedules"], night["unapproved"]) == (["false"], ["echo"])
    assert "-12-31T15:00:00" in midwatch("schedule", "resume", "false", json=True)["next_run"]


def test_five_due_times_without_a_stack_leave_one_run_and_four_missed(sleeper):
    eventually(lambda: records(sleeper, "behind", status="succeeded"))
    assert [
        (datetime.fromisoformat(run["scheduled_for"]), run["reason"], run["attempts"])
        for run in records(sleeper, "behind")[:5]
    ] == [
        *((sleeper.latest - back * MINUTE, "missed", 0) for back in (4, 3, 2, 1)),
        (sleeper.latest, None, 1),
    ]


def test_a_real_schedule_fires_and_starts_the_run_itself(sleeper):
    run = eventually(lambda: records(sleeper, "tick", status="succeeded"), timeout=120)[0]
    due = sleeper.latest + MINUTE
    assert (run["trigger"], datetime.fromisoformat(run["scheduled_for"])) == ("schedule", due)
    assert run["workflow_id"].endswith(f"{due:%Y-%m-%dT%H:%M:%SZ}"), "Temporal's, not catch-up's"
    assert sleeper.client.runs.logs(run["id"]).decode().strip() == run["scheduled_for"]


def test_a_trigger_runs_at_once_and_the_due_time_that_it_outlasts_is_skipped(sleeper):
    eventually(lambda: records(sleeper, "slow", reason="overlap"), timeout=120)
    triggered, *due = records(sleeper, "slow")
    assert (triggered["trigger"], triggered["status"]) == ("temporal", "running")
    assert (due[0]["status"], due[0]["reason"]) == ("skipped", "overlap")
