"""What becomes of a run's changes. The guest here enforces nothing, and sometimes lies."""

import gc
import hashlib

import pytest
from msgspec.structs import replace

from midwatch.model.errors import Fenced, NotFound
from midwatch.model.files.entry import Entry, Kind
from midwatch.records import runs
from midwatch.records.audit import audit
from midwatch.service.sync import transfer
from midwatch.storage.trees import StoredTrees
from tests.workspaces.guests import file_entry


def rejected(committed):
    return {item["path"]: item["reason"] for item in committed.files["rejected"]}


def test_a_run_commits_what_it_added_changed_and_deleted(driver):
    driver.push({"keep": b"1", "dir/change": b"2", "dir/delete": b"3"})
    job = driver.start()
    job.guest.write("dir/change", b"two")
    job.guest.write("new/deep/file", b"4")
    job.guest.remove("dir/delete")
    committed = job.end()
    assert committed.version == 2
    assert committed.files == {
        "added": 1,
        "changed": 1,
        "deleted": 1,
        "conflicts": [],
        "rejected": [],
    }
    assert driver.files() == {"keep": b"1", "dir/change": b"two", "new/deep/file": b"4"}
    assert driver.files(version=1) == {"keep": b"1", "dir/change": b"2", "dir/delete": b"3"}
    with driver.ctx.db.read() as tx:
        entry = tx.execute(
            audit.select().filter_by(run_id=job.run.id, kind="files.committed")
        ).one()
    assert entry.detail["paths"] == [
        "deleted dir/delete",
        "changed dir/change",
        "added new/deep/file",
    ]


def test_a_run_that_only_moves_a_folders_time_makes_no_version(driver):
    driver.push({"dir/a": b"1"})
    job = driver.start(write=["dir/", "out/new/"])
    job.guest.entries[b"dir"] = replace(job.guest.entries[b"dir"], mtime_ns=5)
    job.guest.put(Entry(b"out/new", Kind.FOLDER, 0o755, 0))
    committed = job.end()
    assert (committed.version, committed.files["rejected"]) == (None, [])


def test_a_failed_run_leaves_the_head_and_keeps_its_partial_output(driver):
    driver.push({"a": b"1"})
    job = driver.start()
    job.guest.write("half", b"ha")
    assert job.end(keep=False).version is None
    assert driver.files() == {"a": b"1"}
    assert driver.files(run=job.run.id) == {"a": b"1", "half": b"ha"}


def test_each_step_can_be_repeated_and_a_failed_finish_moves_nothing(driver):
    driver.push({"a": b"1"})
    job = driver.start()
    driver.push({"late": b"2"})
    transfer.sync_in(driver.ctx, job.attempt, job.guest)
    assert job.guest.files() == {"a": b"1"}
    job.guest.write("b", b"3")
    assert job.sync_out() == job.sync_out()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("midwatch.service.runs.settlement.close", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.settle()
    assert "b" not in driver.files()
    assert job.settle().version == job.settle().version == 3


def test_an_attempt_that_was_replaced_stores_nothing(driver):
    job = driver.start()
    job.guest.write("a", b"1")
    listing = job.guest.list_files

    def replaced_meanwhile(most_bytes):
        with driver.ctx.db.write(driver.tenant.id) as tx:
            runs.update(tx, job.run.id, attempt=2)
        return listing(most_bytes)

    job.guest.list_files = replaced_meanwhile
    with pytest.raises(Fenced):
        job.sync_out()
    with pytest.raises(NotFound):
        driver.files(run=job.run.id)
    assert not list(driver.ctx.bucket.list("tenants/"))


def test_a_run_can_start_from_an_older_version(driver):
    driver.push({"a": b"1"})
    driver.push({"a": b"2"})
    job = driver.start(base_version=1)
    assert job.guest.files() == {"a": b"1"}
    job.guest.write("b", b"3")
    job.end()
    assert driver.files() == {"a": b"2", "b": b"3"}


def test_a_person_and_a_run_at_once_lose_nothing(driver):
    driver.push({"both.txt": b"0", "run-deletes": b"0", "person-deletes": b"0"})
    job = driver.start()
    driver.push({"b.txt": b"p", "both.txt": b"p", "run-deletes": b"p", "person-deletes": None})
    for path in ("a.txt", "both.txt", "person-deletes"):
        job.guest.write(path, b"r")
    job.guest.remove("run-deletes")
    committed = job.end()
    assert driver.files() == {
        "a.txt": b"r",
        "b.txt": b"p",
        "both.txt": b"p",
        f"both.conflict-{job.run.id}.txt": b"r",
        "run-deletes": b"p",
        "person-deletes": b"r",
    }
    assert committed.files["conflicts"] == ["both.txt", "person-deletes", "run-deletes"]
    assert f"both.conflict-{job.run.id}.txt" in committed.warnings[0]


SECRETS = {".env": b"1", "app/.env.production": b"2", ".ssh/id_ed25519": b"3", "x/.NetRC": b"4"}


@pytest.mark.parametrize("attack", ["write", "delete", "rename", "link", "chmod"])
def test_protected_files_survive_a_guest_that_does_not_guard_them(driver, attack):
    driver.push(SECRETS | {".env.example": b"old"})
    before = driver.entries()
    job = driver.start()
    for path, content in SECRETS.items():
        job.guest.remove(path)
        if attack == "write":
            job.guest.write(path, b"evil")
        elif attack == "rename":
            job.guest.write(f"moved/{path}", content)
        elif attack == "link":
            job.guest.link(path, b"/etc/passwd")
        elif attack == "chmod":
            job.guest.write(path, content, mode=0o777)
    job.guest.write(".env.example", b"new")
    job.guest.write("new/.AWS/credentials", b"evil")
    committed = job.end()
    assert driver.files() == driver.files(run=job.run.id) == SECRETS | {".env.example": b"new"}
    assert all(driver.entries()[path.encode()] == before[path.encode()] for path in SECRETS)
    assert rejected(committed).items() >= dict.fromkeys([*SECRETS, "new/.AWS"], "protected").items()


def test_a_protected_files_folder_cannot_be_moved_or_replaced(driver):
    driver.push({"app/.env": b"1", "app/main.py": b"2", "lib/.env": b"3"})
    job = driver.start()
    job.guest.link("lib", b"/tmp")
    job.guest.remove("app")
    job.guest.write("app2/.env", b"1")
    job.guest.write("app2/main.py", b"2")
    assert rejected(job.end()) == dict.fromkeys(["app/.env", "app2/.env", "lib/.env"], "protected")
    assert driver.files() == {"app/.env": b"1", "app2/main.py": b"2", "lib/.env": b"3"}


def test_write_confines_changes_and_read_what_is_sent(driver):
    driver.push(
        {"data/in": b"1", "data/gone": b"2", "out/old": b"3", "private/x": b"4", "top": b"5"}
    )
    job = driver.start(read=["data/"], write=["./out/"])
    assert job.guest.files() == {"data/in": b"1", "data/gone": b"2"}
    assert job.guest.notes == {b"files.txt": b"data/gone\ndata/in\n"}
    for path in ("data/in", "out/old", "outside", "top"):
        job.guest.write(path, b"job")
    job.guest.remove("data/gone")
    refused = ["data/in", "data/gone", "outside", "top"]
    assert rejected(job.end()) == dict.fromkeys(refused, "not_writable")
    assert driver.files() == driver.files(version=1) | {"out/old": b"job"}


def test_a_file_that_the_job_never_saw_is_not_replaced_by_chance(driver):
    driver.push({"data/in": b"1", "notes.txt": b"mine"})
    job = driver.start(read=["data"])
    job.guest.write("notes.txt", b"job")
    assert job.end().files["conflicts"] == ["notes.txt"]
    assert driver.files()["notes.txt"] == b"mine"
    assert driver.files()[f"notes.conflict-{job.run.id}.txt"] == b"job"


def test_a_guests_hashes_sizes_and_paths_are_not_trusted(driver):
    driver.push({".env": b"secret", "a": b"old"})
    job = driver.start(read=["a"])
    job.guest.write("a", b"real")
    job.guest.entries[b"a"] = replace(file_entry(b"a", b"claimed"), mode=0o6755)
    job.guest.write("thief", b"")
    job.guest.entries[b"thief"] = file_entry(b"thief", b"secret")
    job.guest.write("d/" * 70 + "deep", b"x")
    job.guest.entries[b"../up"] = file_entry(b"../up", b"x")
    job.guest.write(".midwatch/state", b"x")
    assert rejected(job.end()) == {"../up": "invalid", "d/" * 64 + "d": "invalid"}
    stored = driver.entries()[b"a"]
    assert (stored.size, stored.sha256, stored.mode) == (4, hashlib.sha256(b"real").digest(), 0o755)
    assert driver.files() == {".env": b"secret", "a": b"real", "thief": b""}


def test_ignored_paths_are_neither_stored_nor_deleted(driver):
    driver.push(
        {".midwatchignore": b"\xef\xbb\xbf*.log\r\ncache/\r\n!keep.log\r\n", "old.log": b"1"}
    )
    job = driver.start()
    for path in ("new.log", "keep.log", "a/cache/keep.log", "report"):
        job.guest.write(path, b"2")
    job.guest.remove("old.log")
    assert rejected(job.end()) == {}
    assert driver.files().keys() == {".midwatchignore", "old.log", "keep.log", "report"}


@pytest.mark.parametrize(
    ("files", "deleted", "moved", "expected"),
    [
        (39, 20, 0, (20, True)),
        (40, 20, 0, (20, False)),
        (19, 19, 0, (19, False)),
        (30, 30, 25, (5, False)),
    ],
)
def test_a_bulk_delete_is_twenty_files_and_over_half(driver, files, deleted, moved, expected):
    driver.push({f"f{n}": b"%d" % n for n in range(files)})
    job = driver.start()
    for n in range(deleted):
        job.guest.remove(f"f{n}")
    for n in range(moved):
        job.guest.write(f"archive/f{n}", b"%d" % n)
    assert job.sync_out() == transfer.Changes(*expected)


@pytest.mark.parametrize("level", ["off", "warn", "enforce"])
def test_guardrails_warn_or_hold_back(driver, level):
    text = b" ".join(b"word%d" % n for n in range(200))
    driver.push({"report.md": text})
    job = driver.start(guardrails={"files": level})
    careless = {"report_v2.md": b"x", "summary.md": text + b" more", "2099-01-01.md": b"x"}
    for path, content in (careless | {"fine.md": b"y"}).items():
        job.guest.write(path, content)
    committed = job.end()
    assert [warning.split()[0] for warning in committed.warnings] == sorted(careless) * (
        level != "off"
    )
    assert driver.files(run=job.run.id).keys() == {"report.md", "fine.md", *careless}
    held = careless.keys() if level == "enforce" else set()
    assert rejected(committed).keys() == held
    assert driver.files().keys() == {"report.md", "fine.md", *careless} - held


def test_a_rename_that_is_held_back_deletes_nothing(driver):
    stays = {"in/moved": b"1", "notes/edited.md": b"2", "report.md": b"3"}
    driver.push(stays | {"drafts/draft.md": b"4", "logs/old": b"5"})
    job = driver.start(guardrails={"files": "enforce"})
    for path in ("in", "notes/edited.md", "drafts", "logs"):
        job.guest.remove(path)
    job.guest.write("out/2099-01-01", b"1")
    job.guest.write("notes/2099-01-01.md", b"2, and more")
    job.guest.write("report_v2.md", b"4")
    held = ["in/moved", "notes/edited.md", "out/2099-01-01", "notes/2099-01-01.md"]
    assert rejected(job.end()) == dict.fromkeys(held, "future_date")
    assert driver.files() == stays | {"report_v2.md": b"4"}


def test_the_record_warns_of_new_ignore_rules(driver):
    job = driver.start()
    job.guest.write(".midwatchignore", b"*")
    assert "The job changed .midwatchignore" in job.end().warnings[0]
    assert driver.start().end().warnings == []


def test_no_step_leaves_a_tree_in_memory_for_the_garbage_collector(driver):
    def trees():
        return sum(type(found) is StoredTrees for found in gc.get_objects())

    gc.collect()
    before = trees()
    gc.disable()
    try:
        driver.push({"dir/a": b"1"})
        job = driver.start()
        job.guest.write("dir/b", b"2")
        job.end()
        assert driver.files() == {"dir/a": b"1", "dir/b": b"2"}
        assert trees() == before
    finally:
        gc.enable()
