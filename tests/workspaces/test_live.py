"""The rounds of live sync, one at a time."""

import pytest

from midwatch.model.errors import Fenced
from midwatch.records.audit import audit
from midwatch.service.sync import live
from midwatch.service.sync.live import LiveSync


def start(driver, **spec):
    job = driver.start(sync="live", **spec)
    sync = LiveSync(driver.ctx, job.attempt, job.guest)

    def finish(contents):
        for path, content in contents.items():
            job.guest.write(path, content)
        sync.commit([path.encode() for path in contents])

    return job, finish, sync.pull


def test_files_sync_both_ways_and_deletions_wait_for_the_end(driver):
    driver.push({"old": b"0", "theirs": b"0", "withdrawn": b"0", "swap/x": b"0"})
    job, finish, pull = start(driver)
    job.guest.remove("old")
    finish({"out/report": b"1", "swap": b"file"})
    finish({"out/report": b"2"})
    driver.push({"theirs": b"p", "in/new": b"p", "withdrawn": None})
    pull()
    both = {"theirs": b"p", "in/new": b"p", "out/report": b"2"}
    assert driver.files() == both | {"old": b"0", "swap/x": b"0"}
    assert job.guest.files() == both | {"swap": b"file"}
    finish({"theirs": b"p, then the job"})
    committed = job.end()
    assert driver.files() == job.guest.files()
    assert committed.files == {
        "added": 2,
        "changed": 1,
        "deleted": 2,
        "conflicts": [],
        "rejected": [],
    }


def test_a_failed_run_keeps_what_it_had_finished_and_deletes_nothing(driver):
    driver.push({"old": b"0"})
    job, finish, _ = start(driver)
    job.guest.remove("old")
    finish({"done": b"1"})
    job.guest.write("half", b"2")
    committed = job.end(keep=False)
    assert (committed.version, committed.files["added"]) == (2, 1)
    assert driver.files() == {"old": b"0", "done": b"1"}


def test_a_conflicting_file_has_one_copy_however_often_it_is_written(driver):
    driver.push({"a.txt": b"0"})
    job, finish, pull = start(driver)
    job.guest.write("a.txt", b"job 0")
    driver.push({"a.txt": b"person"})
    pull()
    assert job.guest.files() == {"a.txt": b"job 0"}
    finish({"a.txt": b"job 1"})
    finish({"a.txt": b"job 2"})
    assert job.end().files["conflicts"] == ["a.txt"]
    assert driver.files() == {"a.txt": b"person", f"a.conflict-{job.run.id}.txt": b"job 2"}


def test_every_rule_holds_while_live(driver):
    driver.push({".midwatchignore": b"*.tmp", "out/.env": b"0", "out/report.md": b"0"})
    job, finish, pull = start(
        driver, read=["out/"], write=["out/"], guardrails={"files": "enforce"}
    )
    finish(
        dict.fromkeys(["out/.env", "elsewhere", "out/x.tmp", "out/report_v2.md", "out/ok"], b"job")
    )
    assert driver.files() == driver.files(version=1) | {"out/ok": b"job"}
    driver.push({"private": b"p"})
    pull()
    assert "private" not in job.guest.files()
    refused = {item["path"] for item in job.end().files["rejected"]}
    assert refused == {"out/.env", "elsewhere", "out/report_v2.md"}
    with pytest.raises(Fenced):
        finish({"out/late": b"job"})


def test_a_chatty_job_cannot_fill_the_audit_log(driver, monkeypatch):
    monkeypatch.setattr(live, "_MAX_AUDITED", 2)
    job, finish, _ = start(driver)
    for n in range(4):
        finish({f"{n}/{m}": b"" for m in range(80)})
    with driver.ctx.db.read() as tx:
        entries = tx.execute(audit.select().filter_by(run_id=job.run.id)).all()
    assert [(e.detail["added"], len(e.detail["paths"])) for e in entries] == [(80, 50)] * 2


def test_a_job_that_lost_a_conflict_does_not_win_it_by_writing_again(driver):
    driver.push({"a.txt": b"0"})
    job, finish, pull = start(driver)
    driver.push({"a.txt": b"person"})
    for content in (b"job 1", b"job 2"):
        finish({"a.txt": content})
        pull()
    job.end()
    assert driver.files() == {"a.txt": b"person", f"a.conflict-{job.run.id}.txt": b"job 2"}


def test_a_failed_run_leaves_no_lock_journal_or_scratch_file(driver):
    job, finish, _ = start(driver)
    finish(dict.fromkeys([".git/index.lock", "a.db-journal", "tmp/scratch", "uv.lock"], b"1"))
    job.guest.remove("tmp")
    assert job.end(keep=False).files["added"] == 1
    assert driver.entries().keys() == {b"uv.lock"}
