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


def test_a_run_commits_what_it_added_changed_and_deleted(desk):
    desk.push({"keep": b"1", "dir/change": b"2", "dir/delete": b"3"})
    job = desk.start()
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
    assert desk.files() == {"keep": b"1", "dir/change": b"two", "new/deep/file": b"4"}
    assert desk.files(version=1) == {"keep": b"1", "dir/change": b"2", "dir/delete": b"3"}
    with desk.ctx.db.read() as tx:
        entry = tx.execute(audit.select().filter_by(run_id=job.run.id)).one()
    assert entry.detail["paths"] == [
        "deleted dir/delete",
        "changed dir/change",
        "added new/deep/file",
    ]


def test_a_run_that_only_moves_a_folders_time_makes_no_version(desk):
    desk.push({"dir/a": b"1"})
    job = desk.start(write=["dir/", "out/new/"])
    job.guest.entries[b"dir"] = replace(job.guest.entries[b"dir"], mtime_ns=5)
    job.guest.put(Entry(b"out/new", Kind.FOLDER, 0o755, 0))
    committed = job.end()
    assert (committed.version, committed.files["rejected"]) == (None, [])


def test_a_failed_run_leaves_the_head_and_keeps_its_half(desk):
    desk.push({"a": b"1"})
    job = desk.start()
    job.guest.write("half", b"ha")
    assert job.end(keep=False).version is None
    assert desk.files() == {"a": b"1"}
    assert desk.files(run=job.run.id) == {"a": b"1", "half": b"ha"}


def test_each_step_can_be_repeated_and_a_failed_finish_moves_nothing(desk):
    desk.push({"a": b"1"})
    job = desk.start()
    desk.push({"late": b"2"})
    transfer.sync_in(desk.ctx, job.attempt, job.guest)
    assert job.guest.files() == {"a": b"1"}
    job.guest.write("b", b"3")
    assert job.sync_out() == job.sync_out()
    with pytest.raises(ZeroDivisionError):
        transfer.commit(desk.ctx, job.run, keep=True, finish=lambda *_: 1 / 0)
    assert "b" not in desk.files()
    assert job.settle().version == job.settle().version == 3


def test_an_attempt_that_was_replaced_stores_nothing(desk):
    job = desk.start()
    job.guest.write("a", b"1")
    listing = job.guest.list_files

    def replaced_meanwhile(most_bytes):
        with desk.ctx.db.write(desk.tenant.id) as tx:
            runs.update(tx, job.run.id, attempt=2)
        return listing(most_bytes)

    job.guest.list_files = replaced_meanwhile
    with pytest.raises(Fenced):
        job.sync_out()
    with pytest.raises(NotFound):
        desk.files(run=job.run.id)
    assert not list(desk.ctx.bucket.list("tenants/"))


def test_a_run_can_start_from_an_older_version(desk):
    desk.push({"a": b"1"})
    desk.push({"a": b"2"})
    job = desk.start(base_version=1)
    assert job.guest.files() == {"a": b"1"}
    job.guest.write("b", b"3")
    job.end()
    assert desk.files() == {"a": b"2", "b": b"3"}


def test_a_person_and_a_run_at_once_lose_nothing(desk):
    desk.push({"both.txt": b"0", "run-deletes": b"0", "person-deletes": b"0"})
    job = desk.start()
    desk.push({"b.txt": b"p", "both.txt": b"p", "run-deletes": b"p", "person-deletes": None})
    for path in ("a.txt", "both.txt", "person-deletes"):
        job.guest.write(path, b"r")
    job.guest.remove("run-deletes")
    committed = job.end()
    assert desk.files() == {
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
def test_protected_files_survive_a_guest_that_does_not_guard_them(desk, attack):
    desk.push(SECRETS | {".env.example": b"old"})
    before = desk.entries()
    job = desk.start()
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
    assert desk.files() == desk.files(run=job.run.id) == SECRETS | {".env.example": b"new"}
    assert all(desk.entries()[path.encode()] == before[path.encode()] for path in SECRETS)
    assert rejected(committed).items() >= dict.fromkeys([*SECRETS, "new/.AWS"], "protected").items()


def test_a_protected_files_folder_cannot_be_moved_or_replaced(desk):
    desk.push({"app/.env": b"1", "app/main.py": b"2", "lib/.env": b"3"})
    job = desk.start()
    job.guest.link("lib", b"/tmp")
    job.guest.remove("app")
    job.guest.write("app2/.env", b"1")
    job.guest.write("app2/main.py", b"2")
    assert rejected(job.end()) == dict.fromkeys(["app/.env", "app2/.env", "lib/.env"], "protected")
    assert desk.files() == {"app/.env": b"1", "app2/main.py": b"2", "lib/.env": b"3"}


def test_write_confines_changes_and_read_what_is_sent(desk):
    desk.push({"data/in": b"1", "data/gone": b"2", "out/old": b"3", "private/x": b"4", "top": b"5"})
    job = desk.start(read=["data/"], write=["./out/"])
    assert job.guest.files() == {"data/in": b"1", "data/gone": b"2"}
    assert job.guest.notes == {b"files.txt": b"data/gone\ndata/in\n"}
    for path in ("data/in", "out/old", "outside", "top"):
        job.guest.write(path, b"job")
    job.guest.remove("data/gone")
    refused = ["data/in", "data/gone", "outside", "top"]
    assert rejected(job.end()) == dict.fromkeys(refused, "not_writable")
    assert desk.files() == desk.files(version=1) | {"out/old": b"job"}


def test_a_file_that_the_job_never_saw_is_not_replaced_by_chance(desk):
    desk.push({"data/in": b"1", "notes.txt": b"mine"})
    job = desk.start(read=["data"])
    job.guest.write("notes.txt", b"job")
    assert job.end().files["conflicts"] == ["notes.txt"]
    assert desk.files()["notes.txt"] == b"mine"
    assert desk.files()[f"notes.conflict-{job.run.id}.txt"] == b"job"


def test_a_guests_word_on_hashes_sizes_and_paths_is_not_taken(desk):
    desk.push({".env": b"secret", "a": b"old"})
    job = desk.start(read=["a"])
    job.guest.write("a", b"real")
    job.guest.entries[b"a"] = replace(file_entry(b"a", b"claimed"), mode=0o6755)
    job.guest.write("thief", b"")
    job.guest.entries[b"thief"] = file_entry(b"thief", b"secret")
    job.guest.write("d/" * 70 + "deep", b"x")
    job.guest.entries[b"../up"] = file_entry(b"../up", b"x")
    job.guest.write(".midwatch/state", b"x")
    assert rejected(job.end()) == {"../up": "invalid", "d/" * 64 + "d": "invalid"}
    stored = desk.entries()[b"a"]
    assert (stored.size, stored.sha256, stored.mode) == (4, hashlib.sha256(b"real").digest(), 0o755)
    assert desk.files() == {".env": b"secret", "a": b"real", "thief": b""}


def test_ignored_paths_are_neither_stored_nor_deleted(desk):
    desk.push({".midwatchignore": b"\xef\xbb\xbf*.log\r\ncache/\r\n!keep.log\r\n", "old.log": b"1"})
    job = desk.start()
    for path in ("new.log", "keep.log", "a/cache/keep.log", "report"):
        job.guest.write(path, b"2")
    job.guest.remove("old.log")
    assert rejected(job.end()) == {}
    assert desk.files().keys() == {".midwatchignore", "old.log", "keep.log", "report"}


@pytest.mark.parametrize(
    ("files", "deleted", "moved", "expected"),
    [
        (39, 20, 0, (20, True)),
        (40, 20, 0, (20, False)),
        (19, 19, 0, (19, False)),
        (30, 30, 25, (5, False)),
    ],
)
def test_a_bulk_delete_is_twenty_files_and_over_half(desk, files, deleted, moved, expected):
    desk.push({f"f{n}": b"%d" % n for n in range(files)})
    job = desk.start()
    for n in range(deleted):
        job.guest.remove(f"f{n}")
    for n in range(moved):
        job.guest.write(f"archive/f{n}", b"%d" % n)
    assert job.sync_out() == transfer.Changes(*expected)


@pytest.mark.parametrize("level", ["off", "warn", "enforce"])
def test_guardrails_warn_or_hold_back(desk, level):
    text = b" ".join(b"word%d" % n for n in range(200))
    desk.push({"report.md": text})
    job = desk.start(guardrails={"files": level})
    careless = {"report_v2.md": b"x", "summary.md": text + b" more", "2099-01-01.md": b"x"}
    for path, content in (careless | {"fine.md": b"y"}).items():
        job.guest.write(path, content)
    committed = job.end()
    assert [warning.split()[0] for warning in committed.warnings] == sorted(careless) * (
        level != "off"
    )
    assert desk.files(run=job.run.id).keys() == {"report.md", "fine.md", *careless}
    held = careless.keys() if level == "enforce" else set()
    assert rejected(committed).keys() == held
    assert desk.files().keys() == {"report.md", "fine.md", *careless} - held


def test_a_rename_that_is_held_back_deletes_nothing(desk):
    stays = {"in/moved": b"1", "notes/edited.md": b"2", "report.md": b"3"}
    desk.push(stays | {"drafts/draft.md": b"4", "logs/old": b"5"})
    job = desk.start(guardrails={"files": "enforce"})
    for path in ("in", "notes/edited.md", "drafts", "logs"):
        job.guest.remove(path)
    job.guest.write("out/2099-01-01", b"1")
    job.guest.write("notes/2099-01-01.md", b"2, and more")
    job.guest.write("report_v2.md", b"4")
    held = ["in/moved", "notes/edited.md", "out/2099-01-01", "notes/2099-01-01.md"]
    assert rejected(job.end()) == dict.fromkeys(held, "future_date")
    assert desk.files() == stays | {"report_v2.md": b"4"}


def test_the_record_warns_of_new_ignore_rules(desk):
    job = desk.start()
    job.guest.write(".midwatchignore", b"*")
    assert "The job changed .midwatchignore" in job.end().warnings[0]
    assert desk.start().end().warnings == []


def test_no_step_leaves_a_tree_in_memory_for_the_garbage_collector(desk):
    def trees():
        return sum(type(found) is StoredTrees for found in gc.get_objects())

    gc.collect()
    before = trees()
    gc.disable()
    try:
        desk.push({"dir/a": b"1"})
        job = desk.start()
        job.guest.write("dir/b", b"2")
        job.end()
        assert desk.files() == {"dir/a": b"1", "dir/b": b"2"}
        assert trees() == before
    finally:
        gc.enable()
