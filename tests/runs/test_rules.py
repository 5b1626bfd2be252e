"""The pure rules of a run: who starts next, what is retried, and what a restriction means."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from midwatch.model.errors import Invalid
from midwatch.model.runs.outcomes import host_disk_full, last_lines
from midwatch.model.runs.placement import HostCapacity, Slot, Waiter, next_to_start
from midwatch.model.runs.restriction import narrowed
from midwatch.model.runs.retries import is_billable, retry_delay
from midwatch.model.runs.run import Outcome, Reason, Status
from midwatch.model.task import TaskSpec
from midwatch.model.units import MiB

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def host(name, memory=4, slots=8, images=("default",), draining=False, starts=None, **more):
    return HostCapacity(name, memory, slots, list(images), draining, NOW, starts, **more)


def waiter(tenant, waited=0, memory=1, image="default", served=None):
    served_at = None if served is None else NOW - timedelta(seconds=served)
    return Waiter(tenant, tenant, NOW - timedelta(seconds=waited), image, memory, served_at)


BOTH = [waiter("a", served=9), waiter("b", served=1)]


@pytest.mark.parametrize(
    ("waiters", "taken", "hosts", "chosen"),
    [
        ([waiter("a", 9), waiter("b", 1)], [], [host("h")], ("a", "h")),
        ([waiter("a", 9), waiter("b", 1)], [Slot("a", "h", 1)], [host("h")], ("b", "h")),
        ([waiter("a", 9, served=1), waiter("b", 1, served=5)], [], [host("h")], ("b", "h")),
        ([waiter("a")], [Slot("a", "h", 1)] * 2, [host("h")], None),
        ([waiter("a")], [Slot("b", "h", 1)], [host("h"), host("i")], ("a", "i")),
        ([waiter("a")], [Slot("b", "h", 1)], [host("h", slots=1), host("i", draining=True)], None),
        ([waiter("a")], [Slot("b", "i", 1)], [host("h", fault="Full."), host("i")], ("a", "i")),
        ([waiter("a", 9, image="gpu"), waiter("b")], [], [host("h")], ("b", "h")),
        ([waiter("a", 9, memory=4), waiter("b")], [Slot("c", "h", 1)], [host("h")], None),
        ([waiter("a")], [Slot("b", "h", 1, starting=True)], [host("h", starts=1)], None),
        ([waiter("a")], [Slot("b", "h", 1)], [host("h", starts=1)], ("a", "h")),
        (BOTH, [Slot("a", "h", 1)], [host("h", starts=1)], ("a", "h")),
        (BOTH, [Slot("a", "h", 1)], [host("h", starts=1, slots=2)], ("b", "h")),
        (BOTH, [Slot("a", "h", 3)], [host("h", starts=1)], ("b", "h")),
    ],
    ids=[
        "oldest first",
        "fewest running before oldest",
        "served longest ago before oldest",
        "the tier's limit",
        "the emptier host",
        "no host that is full or draining",
        "no host that has a fault",
        "what no host suits holds nobody up",
        "small runs do not starve a large one",
        "no host that is busy starting sandboxes",
        "a sandbox that has started is in nobody's way",
        "with room for all, starts go round in turn",
        "but the last slot goes to the fewest running",
        "and so does the last memory",
    ],
)
def test_who_starts_next(waiters, taken, hosts, chosen):
    found = next_to_start(waiters, taken, hosts, {"a": 2, "b": None})
    assert (found and (found[0].tenant_id, found[1].id)) == chosen


@pytest.mark.parametrize(
    ("reasons", "retries", "at_most_once", "started", "seconds"),
    [
        (["exit_code"], 0, False, True, None),
        (["exit_code"], 2, False, True, 5),
        (["timeout", "out_of_memory"], 2, False, True, 10),
        (["exit_code"] * 3, 2, False, True, None),
        (["exit_code"] * 12, 20, False, True, 600),
        (["sandbox_lost", "platform", "exit_code"], 1, False, True, 5),
        (["exit_code", "sandbox_lost"], 1, False, True, 1),
        (["platform"] * 6, 20, False, True, None),
        (["sandbox_lost"], 3, True, True, None),
        (["platform"], 0, True, False, 1),
        (["gate_denied"], 3, False, True, None),
        (["storage"], 3, False, True, None),
    ],
)
def test_what_is_tried_again(reasons, retries, at_most_once, started, seconds):
    outcomes = [Outcome(Status.FAILED, Reason(reason)) for reason in reasons]
    delay = retry_delay(outcomes, retries=retries, at_most_once=at_most_once, job_started=started)
    assert (delay and delay.total_seconds()) == seconds


@pytest.mark.parametrize(
    ("need", "others", "starts"),
    [(4, 6, True), (5, 6, False), (50, 0, True), (0, 50, True)],
    ids=["it fits", "it waits", "alone, any need fits", "a small task never waits"],
)
def test_disk_is_counted_by_what_each_task_used_last_time(need, others, starts):
    waiters = [replace(waiter("a", 9), disk=need), waiter("b")]
    taken, limits = [Slot("c", "h", 1, disk=others)], {"a": None, "b": None}
    chosen, _ = next_to_start(waiters, taken, [host("h", disk=10)], limits)
    assert chosen.tenant_id == ("a" if starts else "b")


@pytest.mark.parametrize(
    ("sizes", "free"), [([200], True), ([600], False), ([200, 200], False), ([8, 8, 8], True)]
)
def test_filling_the_disk_earns_no_series_of_free_attempts(sizes, free):
    tried = []
    for size in sizes:
        tried.append(host_disk_full(size * MiB, tried))
    delay = retry_delay(tried, retries=0, at_most_once=False, job_started=True)
    assert tried[-1].reason is Reason.PLATFORM
    assert (delay is not None, is_billable(tried[-1])) == (free, not free)


def test_restrictions_only_add_up():
    spec = TaskSpec(command="x", secrets=["KEY"], budget="2")
    first = narrowed(spec, {}, {"deny": ["a.test"], "budget": "$1.50"})
    both = narrowed(spec, first, {"deny": ["b.test", "a.test"], "revoke": ["KEY"]})
    assert both == {"deny": ["a.test", "b.test"], "revoke": ["KEY"], "budget": "1.5"}
    for more in ({}, {"budget": "1.6"}, {"budget": "NaN"}, {"budget": "-1"}, {"revoke": ["KYE"]}):
        with pytest.raises(Invalid):
            narrowed(spec, both, more)


def test_the_tail_for_a_history_is_short_and_has_no_token_or_control():
    tail = last_lines(
        b"x" * 9000 + b"\n\x1b[31mred\x1b[m \x1b]0;t\x07 eyJhbGc.eyJzdWI.c2ln\xff\r\n"
    )
    assert tail.endswith("x\nred \\x1b]0;t\\x07 [token]\ufffd")
    assert len(tail.encode()) == 1024
