"""Followers and joins, through the real admission and settlement."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from midwatch.model.errors import Conflict, Invalid
from midwatch.model.pipelines.views import as_tree
from midwatch.model.runs.run import Status, Trigger
from midwatch.model.task import TaskSpec
from midwatch.model.taskfile.validate import digest_of
from midwatch.service.pipelines import pipeline_runs
from midwatch.service.runs import lifecycle
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from tests.pipelines.conftest import NIGHTLY
from tests.support.postgres import on_both_databases
from tests.support.simulator import FAILED


def next_night(flow, hour=3):
    now = flow.ctx.now()
    due = (now + timedelta(days=1)).replace(hour=hour, minute=0, second=0, microsecond=0)
    flow.sim.pass_time((due - now).total_seconds())
    return due


def test_a_join_starts_once_when_the_last_root_of_that_due_time_has_succeeded(flow):
    flow.fan_in(**NIGHTLY)
    due = next_night(flow)
    for root in "abc":  # Each ends before the next one's workflow arrives.
        assert flow.states("merge") == []
        flow.fire(root, due)
        flow.finish(root)
    flow.drain()
    assert flow.states("merge") == flow.states("report") == ["succeeded"]
    assert len({(run.pipeline, run.logical_time) for run in flow.runs()}) == 1

    due = next_night(flow)
    flow.fire("a", due)
    flow.drain()
    assert flow.states("merge") == ["succeeded"]
    assert len({run.pipeline for run in flow.runs()}) == 2


@on_both_databases
def test_parents_that_settle_at_the_same_moment_start_one_join(flow):
    roots = [f"source-{n}" for n in range(6)]
    flow.apply(**{root: {} for root in roots}, merge={"after": roots})
    for round_ in range(1, 4):
        flow.start("merge", pipeline=True)
        going, barrier = flow.sim.running(), threading.Barrier(len(roots))
        for run in going:
            flow.sim.work(run, 1)

        def settle(run, barrier=barrier):
            barrier.wait()
            flow.sim.settle(run)

        with ThreadPoolExecutor(len(roots)) as pool:
            list(pool.map(settle, going))
        flow.drain()
        assert flow.states("merge") == ["succeeded"] * round_


@on_both_databases
def test_a_settlement_that_dies_before_its_commit_leaves_the_join_to_the_next(flow, monkeypatch):
    flow.fan_in()
    flow.start("merge", pipeline=True)
    flow.finish("a")
    flow.finish("b")
    real = lifecycle.enqueue

    def die(*args):
        real(*args)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "enqueue", die)
        with pytest.raises(SystemExit):
            flow.finish("c")
    assert (flow.states("c"), flow.states("merge")) == (["running"], [])
    flow.sim.settle(flow.finish("c"))  # The workflow and the reaper both settle it.
    assert flow.states("merge") == ["running"]


def test_retry_resumes_at_the_failed_task_without_its_siblings(flow):
    flow.fan_in(params={"REGION": "eu"})
    flow.start("report", {"REGION": "us"}, pipeline=True, for_time="2026-03-03")
    flow.finish("a")
    failed = flow.finish("b", FAILED)
    flow.finish("c")
    [merge], [report] = flow.runs(task="merge"), flow.runs(task="report")
    assert (merge.reason, report.reason) == ("upstream", "upstream")
    assert merge.message == f"It runs after b, whose run {failed} did not succeed."
    with pytest.raises(Conflict, match=f"midwatch retry {failed}"):
        pipeline_runs.retry(*flow.owner, report.id)

    pipeline_runs.retry(*flow.owner, failed)
    with pytest.raises(Conflict, match="is not over"):
        pipeline_runs.retry(*flow.owner, failed)
    flow.drain()
    assert flow.states("a") == flow.states("c") == ["succeeded"]
    assert flow.states("report") == ["upstream", "succeeded"]
    assert {(r.pipeline, r.logical_date, r.params["REGION"]) for r in flow.runs()} == {
        (merge.pipeline, "2026-03-03", "us")
    }
    shown = as_tree(pipeline_runs.get(*flow.owner, failed))
    assert [(lines + node["task"], node["run"]["status"]) for lines, node in shown] == [
        (name, "succeeded") for name in ("a", "b", "c", "└─ merge", "   └─ report")
    ]


def test_a_second_run_for_a_day_waits_for_the_longer_branch_again(flow):
    flow.apply(
        root={},
        quick={"after": "root"},
        slow={"after": "root"},
        slower={"after": "slow"},
        join={"after": ["quick", "slower"]},
    )
    for done in (0, 1):
        flow.start("root", for_time="2026-03-03")
        for task in ("root", "quick", "slow", "slower"):
            assert len(flow.states("join")) == done
            flow.finish(task)
        flow.drain()
    assert flow.states("join") == ["succeeded"] * 2


def test_roots_that_are_run_by_hand_for_one_day_meet_at_the_join(flow):
    flow.fan_in(**NIGHTLY)
    for root, time in zip(
        "abc", ("2026-03-03", "2026-03-03T03:00", "2026-03-03T04:00+01:00"), strict=True
    ):
        assert flow.states("merge") == []
        flow.start(root, for_time=time)
        flow.drain()
    [merge] = flow.runs(task="merge")
    assert (merge.status, merge.logical_time) == ("succeeded", datetime(2026, 3, 3, 3, tzinfo=UTC))


def test_a_join_that_cannot_complete_is_skipped_and_names_the_parent(flow):
    flow.fan_in(**NIGHTLY)
    flow.start("a")
    flow.drain()
    schedule_state.set_paused(*flow.owner, "c", True)
    flow.fire("a", due := next_night(flow))
    flow.fire("b", due)
    flow.drain()
    manual, paused = flow.runs(task="merge")
    assert manual.message.startswith("It runs after b, which has no run in this pipeline")
    assert paused.message.startswith("It runs after c, which has no run in this pipeline")
    assert flow.states("report") == ["upstream"] * 2


def test_a_join_of_an_hourly_and_a_daily_root_has_a_record_only_when_both_are_due(flow):
    hourly = {"schedule": "0 * * * *", "timezone": "UTC"}
    flow.apply(a=hourly, b=NIGHTLY, merge={"after": ["a", "b"]})
    flow.fire("a", next_night(flow, hour=2))
    flow.drain()
    assert flow.states("merge") == []
    flow.fire("a", due := next_night(flow))
    flow.fire("b", due)
    flow.drain()
    assert flow.states("merge") == ["succeeded"]


def test_a_parent_that_is_skipped_for_overlap_skips_the_join_but_not_its_own_follower(flow):
    flow.apply(a=NIGHTLY, b=NIGHTLY, clean={"after": "a"}, merge={"after": ["clean", "b"]})
    flow.start("a")
    flow.fire("a", due := next_night(flow))
    flow.fire("b", due)
    flow.finish("b")
    assert (flow.states("clean"), flow.states("merge")) == ([], ["upstream"])


def test_a_follower_with_no_zone_stands_for_its_parents_day_and_time(flow):
    flow.apply(a={"schedule": "0 0 * * *", "timezone": "Pacific/Kiritimati"}, b={"after": "a"})
    flow.fire("a", due := next_night(flow, hour=10))
    flow.drain()
    day = (due.date() + timedelta(days=1)).isoformat()
    assert [(run.logical_time, run.logical_date) for run in flow.runs()] == [(due, day)] * 2


@pytest.mark.parametrize("overlap", ["skip", "queue", "replace"])
@pytest.mark.parametrize("by_param", [True, False])
def test_followers_for_three_days_all_run_in_turn(flow, overlap, by_param):
    day = {"params": {"DAY": ""}}
    flow.apply(first=day, second={"after": "first", "overlap": overlap, **day})
    days = ["2026-03-01", "2026-03-02", "2026-03-03"]
    for each in days:
        flow.start("first", **{"params": {"DAY": each}} if by_param else {"for_time": each})
        flow.finish("first")
    assert flow.states("second") == ["running", "queued", "queued"]
    flow.drain()
    ran = flow.runs(task="second", status=Status.SUCCEEDED)
    assert [run.params["DAY"] if by_param else run.logical_date for run in ran] == days


def test_tonights_follower_is_still_skipped_for_overlap(flow):
    flow.apply(a=NIGHTLY, b={"after": "a"})
    for _ in range(2):
        flow.fire("a", next_night(flow))
        flow.finish("a")
    assert flow.states("b") == ["running", "overlap"]


@pytest.mark.parametrize(
    ("one", "other", "meet"),
    [
        (("0 3 * * *", "UTC"), ("0 4 * * *", "UTC"), False),
        (("0 3 * * mon", "UTC"), ("0 3 * * tue", "UTC"), False),
        (("*/2 * * * *", "UTC"), ("1-59/2 * * * *", "UTC"), False),
        (("0 3 * * *", "UTC"), ("0 3 * * *", "Asia/Tokyo"), False),
        (("0 3 * * *", "UTC"), ("0 12 * * *", "Asia/Tokyo"), True),
        (("0 3 * * *", "UTC"), ("0 5 * * *", "Europe/Berlin"), True),  # In summer.
        (("0 3 29 2 *", "UTC"), ("0 3 * * fri", "UTC"), True),
    ],
)
def test_apply_refuses_a_join_whose_roots_are_never_due_at_once(flow, one, other, meet):
    one, other = ({"schedule": cron, "timezone": zone} for cron, zone in (one, other))
    flow.apply(a=one, b=one, clean={"after": "b"}, merge={"after": ["a", "clean"]})
    if meet:
        return flow.apply(b=other)
    with pytest.raises(Invalid, match=r'merge would never run.*a at ".*" in UTC, b at "'):
        flow.apply(b=other)
    return None


def test_apply_refuses_a_cycle_and_a_missing_parent_among_several(flow):
    flow.fan_in()
    with pytest.raises(Invalid, match=r"cycle \((\w+) -> \w+ -> \w+ -> \1\)"):
        flow.apply(c={"after": ["a", "report"]})
    with pytest.raises(Invalid, match="c is to run after nothing, which is not a task"):
        flow.apply(c={"after": ["a", "nothing"]})
    with pytest.raises(Conflict, match="merge runs after c"):
        revisions.remove(*flow.owner, "c")
    assert revisions.get(*flow.owner, "merge")["after"] == ["a", "b", "c"]


def test_a_list_of_one_parent_is_the_same_revision_as_its_name():
    forms = ("a", ["a"], ["a", "a"])
    assert len({digest_of(TaskSpec(command="true", after=form), None) for form in forms}) == 1


@pytest.mark.parametrize("text", ["", "tuesday", "2026-02-30", "0001-01-01", "9999-12-31", "03:00"])
def test_a_bad_logical_time_is_refused_with_an_example(flow, text):
    flow.apply(a=NIGHTLY)
    with pytest.raises(Invalid, match="write it like 2027-01-31"):
        flow.start("a", for_time=text)


def test_a_bare_date_is_the_first_due_time_or_else_midnight_in_the_tasks_zone(flow):
    flow.apply(a={"schedule": "30 6,18 * * mon", "timezone": "Asia/Tokyo"})
    monday, tuesday = (flow.sim[flow.start("a", for_time=f"2026-03-0{n}")] for n in (2, 3))
    assert monday.logical_time == datetime(2026, 3, 1, 21, 30, tzinfo=UTC)
    assert tuesday.logical_time == datetime(2026, 3, 2, 15, tzinfo=UTC)
    assert (monday.logical_date, tuesday.logical_date) == ("2026-03-02", "2026-03-03")


def test_a_join_that_is_added_while_its_parents_run_starts_when_they_have_succeeded(flow):
    flow.apply(a=NIGHTLY, b=NIGHTLY)
    flow.fire("a", due := next_night(flow))
    flow.fire("b", due)
    flow.apply(merge={"after": ["a", "b"]})
    flow.drain()
    [merge] = flow.runs(task="merge", status=Status.SUCCEEDED)
    assert all(node["run"] for node in pipeline_runs.get(*flow.owner, merge.id)["tasks"])


def test_the_failure_of_an_older_run_for_that_time_does_not_stop_the_join(flow):
    flow.apply(a={}, b={}, clean={"after": "a"}, merge={"after": ["clean", "b"]})
    flow.start("merge", pipeline=True, for_time="2026-03-03")
    flow.sim.finish(flow.start("a", for_time="2026-03-03"))
    flow.admit()
    flow.finish("clean")
    flow.finish("a", FAILED)
    flow.drain()
    assert flow.states("clean") == flow.states("merge") == ["succeeded"]


def webhook_run(flow, task):
    return flow.sim.arrive(flow.tenant, task, Trigger.WEBHOOK, waits_turn=True, has_event=True)


@pytest.mark.parametrize("overlap", ["queue", "replace"])
def test_a_due_time_and_runs_for_events_never_drop_each_other(flow, overlap):
    flow.apply(a={**NIGHTLY, "overlap": overlap})
    for _ in range(3):
        webhook_run(flow, "a")
    flow.fire("a", next_night(flow))
    assert flow.states("a") == ["running", "queued", "queued", "queued"]
    flow.drain()
    assert flow.states("a") == ["succeeded"] * 4


def test_a_run_that_replaces_another_and_one_that_waited_for_that_one_both_run(flow):
    flow.apply(a={**NIGHTLY, "overlap": "replace"}, other={})
    flow.sim.slots = 1
    flow.sim.pass_time(0)
    flow.start("other")
    flow.fire("a", next_night(flow))
    webhook_run(flow, "a")
    flow.fire("a", next_night(flow))
    flow.drain()
    assert flow.states("a") == ["replaced", "succeeded", "succeeded"]


def test_the_pipeline_of_a_try_is_that_run_alone(flow):
    flow.fan_in()
    digest = revisions.get(*flow.owner, "report")["digest"]
    tried = flow.sim.arrive(flow.tenant, "report", Trigger.TRY, digest=digest)
    [(_, node)] = as_tree(pipeline_runs.get(*flow.owner, tried))
    assert node["run"]["id"] == tried
