"""Who may try what, and that a try leaves the task's own runs alone. No job runs here."""

import pytest

from midwatch import Client, Conflict, Forbidden
from midwatch.model.access import Role
from midwatch.model.runs.run import Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.records import notifications, pipelines, run_stats
from midwatch.service.notifications import channels
from midwatch.service.pipelines import pipeline_runs
from midwatch.service.reports.overnight import overnight
from midwatch.service.runs import requests
from midwatch.service.tasks import revisions, tries
from midwatch.service.tenants import api_keys
from tests.support.clock import Clock
from tests.support.simulator import FAILED, Simulator
from tests.support.terminal import on_a_terminal
from tests.tasks.test_prune import save

SHELL = {"term": "xterm", "rows": 24, "columns": 80}


def test_a_try_needs_an_approval_of_exactly_what_was_shown(ctx, operator, owner, url, temporal):
    path, client = owner.folder / "midwatch.yaml", owner.client
    save(path, report={"command": "echo one"})
    assert "pass --approve" in owner("try", "report", code=125).stderr
    assert "did you mean report?" in owner("try", "reprot", "--approve", code=125).stderr
    assert (
        "needs a Unix terminal" in owner("try", "report", "--approve", "--shell", code=125).stderr
    )
    with on_a_terminal(owner, "try", "report") as screen:
        assert "requests are real" in screen.expect(r"\[y/N\]")
        screen.type("n\n")
        assert screen.finish() == 125
    shown = client.tries.review("report", path)["digest"]
    save(path, report={"command": "echo two"})
    with pytest.raises(Conflict, match="has changed since it was shown"):
        client.tries.start("report", path, digest=shown)

    def key(role):
        return api_keys.create(ctx, operator, owner.tenant, role)["key"]

    with Client(url, key(Role.DEVELOPER)) as developer, pytest.raises(Forbidden):
        developer.tries.start("report", path)
    assert (client.runs.list(), client.tasks.list()) == ([], [])

    run = client.tries.start("report", path, shell=SHELL)["id"]
    with Client(url, key(Role.OWNER)) as other:
        assert other.tries.review("report", path)["last_try"] is None
        with pytest.raises(Forbidden, match="That shell belongs to"):
            other.tries.send_input(run, 1, b"ls\n", 24, 80)
    assert client.tries.review("report", path)["last_try"] == run


def test_a_try_does_not_disturb_the_tasks_own_runs(request, ctx, operator, temporal):
    ctx.now = Clock()
    tenant = request.getfixturevalue("tenant")
    simulator = Simulator(ctx)
    simulator.task(tenant, retries=3)
    simulator.task(tenant, "follower", after="report")
    channels.add(ctx, operator, tenant.name, "phone", "ntfys://ntfy.example.test/topic")
    before = revisions.get(ctx, operator, tenant.name, "report")

    def start_try():
        draft = revisions.TaskDraft(TaskSpec(command="echo new", retries=3))
        options = {"learn": False, "shell": None}
        at = (ctx, operator, tenant.name, "report")
        record = tries.start(*at, draft, options, params={}, for_time="2020-02-03")
        simulator.ask_again(tenant, record["id"])
        assert simulator[record["id"]].digest == draft.revision().digest != before["digest"]
        return record["id"]

    failing, succeeding = start_try(), start_try()
    due = simulator.arrive(tenant, "report", Trigger.SCHEDULE)
    assert (simulator[due].status, simulator[due].digest) == (Status.RUNNING, before["digest"])
    simulator.finish(succeeding)
    simulator.finish(failing, outcome=FAILED)

    assert (simulator[failing].status, simulator[failing].attempt) == (Status.FAILED, 1)
    assert simulator.billed(tenant)[0] == 2
    assert revisions.get(ctx, operator, tenant.name, "report") == before
    assert requests.listing(ctx, operator, tenant.name, task="follower", limit=9)["items"] == []
    own = requests.listing(ctx, operator, tenant.name, tries=False, limit=9)["items"]
    assert [record["id"] for record in own] == [due]
    with pytest.raises(Conflict, match="was a try"):
        pipeline_runs.retry(ctx, operator, tenant.name, failing)
    assert overnight(ctx, operator, tenant.name)["trouble"] == []
    with ctx.db.read() as tx:
        day = simulator[succeeding].logical_time
        assert day.isoformat() == "2020-02-03T00:00:00+00:00"
        assert not pipelines.has_success(tx, tenant.id, "report", day)
        assert pipelines.at_time(tx, tenant.id, ["report"], day) == []
        assert run_stats.failure_streak(tx, simulator[due]) == 0
        assert tx.execute(notifications.outbox.select()).all() == []
