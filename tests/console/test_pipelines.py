"""Pipeline runs and backfills."""

import pytest

from midwatch.console.pipeline_chart import layers
from midwatch.service.tenants import accounts
from tests.console.client import Page
from tests.pipelines.conftest import NIGHTLY


def test_an_edge_that_skips_a_layer_passes_through_a_cell_of_its_own():
    after = {"a": [], "b": [], "c": ["b"], "d": ["a", "c"], "loop": ["loop"]}
    found = layers({"tasks": [{"task": task, "after": names} for task, names in after.items()]})
    assert [[cell and cell["task"] for cell in layer.cells] for layer in found] == [
        ["a", "b", "loop"],
        [None, "c"],
        ["d"],
    ]
    assert [layer.edges for layer in found] == [[], [(16.67, 25), (50, 75)], [(25, 50), (75, 50)]]


def test_the_graph_retries_only_the_task_that_failed(flow, console):
    flow.fan_in(params={"DAY": "x"})
    user = console()
    user.landing("/tasks/report/run?pipeline=1")
    flow.drain(fails=lambda run: run.task == "b")
    [failed], [skipped] = flow.runs(task="b"), flow.runs(task="report")
    page = user.page(f"/runs/{skipped.id}")
    assert "a succeeded b failed Retry c succeeded merge after a, b, c: skipped" in page.words
    [retry] = [each for each in page.values("form", "action") if "retry" in each]
    user.landing(retry)
    flow.drain()
    assert [len(flow.states(task)) for task in "abc"] == [1, 2, 1]
    page = user.page(f"/runs/{failed.id}")
    assert "A later run has taken its place: succeeded" in page.words
    assert ("after merge: succeeded" in page.words, "Retry" in page.words) == (True, False)

    flow.start("report", {"DAY": "y"}, pipeline=True)
    flow.drain()
    for run in flow.runs(task="merge"):  # One has inherited a param that it does not declare.
        user.landing(f"/runs/{run.id}/again")


def test_a_backfill_is_counted_started_followed_and_cancelled(ctx, operator, flow, console):
    flow.apply(fetch=NIGHTLY | {"params": {"WHO": "x"}}, report={"after": "fetch"})
    accounts.set_tier(ctx, operator, "acme", "free")
    user, address = console(label="Ada"), "/tasks/report/backfill"
    over = user.page(address, first="2024-01-01", last="2024-12-31")
    assert "up to 732 runs" in over.words
    assert ("over the quota" in over.words, "Start the" in over.words) == (True, False)

    days = {"first": "2025-01-01", "last": "2025-01-05", "param.WHO": "1\u202f000"}
    page = user.page(address, **days)
    assert "5 of 5 due times would run" in page.words
    assert "The tier has 100 left this month." in page.words
    assert (flow.runs(), page.values("input", "value").count("1\u202f000")) == ([], 2)
    user.landing(address, **days)
    flow.admit()
    for task in ("fetch", "report"):
        flow.finish(task)
    page = user.page("/tasks/report")
    assert "1 of 5 due times succeeded, 1 under way." in page.words
    [listed] = [link for link in page.links if "backfill=" in link]
    assert "today 12:00 for Thu 2 Jan 03:00 fetch running" in user.page(listed).words
    assert flow.runs()[0].params == {"WHO": "1\u202f000"}
    second = Page(user.submit(address, **days | {"last": "2025-01-06"}).text)
    assert "wait for it, or cancel it." in second.words

    [cancel] = [each for each in page.values("form", "action") if "/backfills/" in each]
    assert "Cancelled by Ada (owner)." in user.landing(cancel).words
    flow.drain()
    [again] = [link for link in user.page("/tasks/report").links if "first=" in link]
    assert "4 of 5 due times would run" in user.page(again).words


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"first": "1/2"}, "not a date"),
        ({"last": "2001-01-01"}, "swap"),
        ({"parallel": "0"}, "1 to"),
    ],
)
def test_wrong_days_are_explained_beside_the_form(flow, console, fields, words):
    flow.apply(fetch=NIGHTLY)
    assert words in console().page("/tasks/fetch/backfill", **fields).words
