"""The guardrail `read_first`."""

import pytest

from midwatch.model.files.read_first import Reads
from tests.workspaces.guests import file_entry
from tests.workspaces.test_live import start
from tests.workspaces.test_runs import rejected


@pytest.mark.parametrize(
    ("level", "traced", "warnings", "held"),
    [
        ("off", Reads(set(), True), [], False),
        ("warn", Reads(set(), True), ["a was replaced"], False),
        ("enforce", Reads(set(), True), ["a was replaced"], True),
        ("enforce", Reads({b"a"}, True), [], False),
        ("enforce", Reads(set(), False), ["The system-call trace dropped", "a was"], False),
        ("enforce", None, ["There is no system-call trace"], False),
    ],
)
def test_each_level(driver, level, traced, warnings, held):
    exempt = {"empty": b"", "hidden": b"1", "build/app": b"1", "in/caf\\xe9": b"1"}
    driver.push({"a": b"old", **exempt})
    seen = ["a", "empty", "build/", "in/"]
    job = driver.start(guardrails={"read_first": level}, read=seen, write=[*seen, "hidden"])
    job.guest.traced = traced
    for path in ("a", "empty", "hidden", "build/app"):
        job.guest.write(path, b"new")
    job.guest.send_files("workspace", [(file_entry(b"in/caf\xe9", b"new"), [b"new"])])

    committed = job.end()

    assert len(committed.warnings) == len(warnings)
    assert all(map(str.startswith, committed.warnings, warnings))
    assert (driver.files()["a"] == b"old") == ("a" in rejected(committed)) == held


def test_a_file_that_was_renamed_over_one_that_is_held_back_stays(driver):
    before = {"draft": b"1", "final": b"2"}
    driver.push(before | {"stale": b"3"})
    job = driver.start(guardrails={"read_first": "enforce"})
    job.guest.traced = Reads(set(), True)
    job.guest.remove("draft")
    job.guest.remove("stale")
    job.guest.write("final", b"1")
    assert rejected(job.end()) == dict.fromkeys(before, "not_read")
    assert driver.files() == before


def test_live_sync_holds_it_back_too(driver):
    driver.push({"blind": b"old", "read": b"old"})
    job, finish, _ = start(driver, guardrails={"read_first": "enforce"})
    job.guest.traced = Reads({b"read"}, True)
    finish({"blind": b"new", "read": b"new"})
    assert driver.files() == {"blind": b"old", "read": b"new"}
    assert rejected(job.end()) == {"blind": "not_read"}
    assert driver.files(run=job.run.id)["blind"] == b"new"
