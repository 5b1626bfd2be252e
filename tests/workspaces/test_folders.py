"""Push, pull and watch, through the API."""

import mmap
import os
import shutil
import threading
from contextlib import nullcontext
from datetime import timedelta

import pytest
from msgspec.structs import replace

from midwatch.client.folder import disk
from midwatch.client.folder.digests import Digests
from midwatch.client.folder.disk import is_safe_path
from midwatch.client.folder.parallel import LARGE
from midwatch.client.folder.remote import Remote
from midwatch.model.errors import Conflict, Damaged, Invalid, OverLimit, Unavailable
from midwatch.model.files import paths
from midwatch.model.units import MiB
from midwatch.service.admin import backup
from midwatch.service.context import open_context
from midwatch.service.workspaces import prune
from midwatch.service.workspaces.views import open_store, view
from midwatch.storage.reader import Reader
from tests.support import eventually
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.folders import describe, make, read
from tests.workspaces.serving import serving

ODD_NAMES = [
    "with space",
    "new\nline",
    "-dash",
    "caf\u00e9",
    "cafe\u0301",
    "bad\udcff",
    r"back\xff",
    "%41?#",
]


def counts(result):
    return result["added"], result["changed"], result["deleted"]


@pytest.fixture
def local(tmp_path):
    return make(tmp_path / "here", {"a.txt": b"a", "dir/b.txt": b"b"})


@pytest.fixture
def other_local(tmp_path):
    return tmp_path / "there"


@pytest.fixture(params=["Linux", "elsewhere"])
def on_any_system(request, monkeypatch):
    """Only Linux can write a file before it has a name."""
    if request.param == "elsewhere":
        monkeypatch.setattr(disk, "_NAMELESS", 0)


@pytest.mark.usefixtures("on_any_system")
def test_a_folder_comes_back_as_it_was(files, local, other_local):
    make(local, {name: os.fsencode(name) for name in ODD_NAMES})
    make(
        local, {"run.sh": b"#!/bin/sh", "empty": b"", "big": os.urandom(3 * MiB + 1), "ro/x": b"x"}
    )
    (local / "run.sh").chmod(0o755)
    (local / "ro").chmod(0o555)
    (local / "nothing").mkdir(0o700)
    (local / "passwd").symlink_to("/etc/passwd")
    (local / "dir/up").symlink_to("../../x")
    os.link(local / "a.txt", local / "hard")
    os.utime(local / "a.txt", ns=(0, 1_234_567_890_123_456_789))
    expected = describe(local)
    os.mkfifo(local / "pipe")

    pushed = files.push(local)
    assert pushed["warnings"] == ["pipe is a FIFO, socket or device; left out."]
    assert counts(files.pull(other_local)) == counts(pushed) == (17, 0, 0)
    assert describe(other_local) == expected
    for file in files.ls():
        if file["kind"] == "file":
            assert (
                files.read(file["path"]) == expected[os.fsdecode(paths.from_text(file["path"]))][0]
            )
    for again in (files.push(local), files.push(other_local), files.pull(other_local)):
        assert (again["version"], counts(again)) == (1, (0, 0, 0))


@pytest.mark.usefixtures("on_any_system")
def test_a_read_only_folder_is_updated_and_stays_read_only(files, local, other_local):
    for name in ("first", "second"):
        (local / "dir").chmod(0o755)
        next((local / "dir").iterdir()).rename(local / "dir" / name)
        (local / "dir").chmod(0o555)
        files.push(local, delete=True)
        files.pull(other_local)
    assert describe(other_local) == describe(local)


@pytest.mark.parametrize("size", [1, 5 * MiB])
def test_an_edit_that_keeps_size_and_time_is_pushed(files, local, size):
    files.push(make(local, {"a.txt": b"a" * size}))
    before = (local / "a.txt").stat()
    with open(local / "a.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0:1] = b"z"
    os.utime(local / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(files.push(local)) == (0, 1, 0)
    assert files.read("a.txt") == b"z" + b"a" * (size - 1)


def test_only_delete_removes_and_only_what_the_folder_had(files, driver, local):
    files.push(local)
    files.write("from-a-run", b"r")
    shutil.rmtree(local / "dir")
    assert files.push(local)["version"] == 2
    assert counts(files.push(local, delete=True)) == (0, 0, 1)
    assert driver.entries().keys() == {b"a.txt", b"from-a-run"}


def test_a_folder_with_no_sync_state_overwrites_and_can_mirror(
    files, driver, local, other_local, tmp_path
):
    files.push(local)
    assert counts(files.push(make(other_local, {"a.txt": b"new"}))) == (0, 1, 0)
    files.push(make(tmp_path / "third", {"dir": b"a file now"}), delete=True)
    assert driver.files() == {"dir": b"a file now"}


def test_a_stale_folder_does_not_undo_a_run(files, driver, local):
    files.push(make(local, {"both.txt": b"0", "gone": b"0"}))
    job = driver.start()
    for path in ("a.txt", "both.txt", "dir/b.txt", "new"):
        job.guest.write(path, b"run")
    job.guest.remove("gone")
    job.end()
    make(local, {"both.txt": b"mine"})
    (local / "dir/b.txt").unlink()
    assert files.push(local, delete=True)["conflicts"] == ["dir/b.txt", "both.txt"]
    merged = dict.fromkeys(["a.txt", f"both.conflict-{job.run.id}.txt", "dir/b.txt", "new"], b"run")
    assert driver.files() == merged | {"both.txt": b"mine"}
    files.pull(local)
    assert read(local) == driver.files()


@pytest.mark.usefixtures("on_any_system")
def test_a_pull_keeps_local_edits(files, driver, local):
    files.push(make(local, {"edited": b"0", "removed": b"0", "old/x": b"0", "lost": b"0"}))
    driver.push(
        {"a.txt": b"theirs", "removed": None, "old/x": None, "old": None, "clash": b"theirs"}
    )
    make(local, dict.fromkeys(["a.txt", "edited", "removed", "clash"], b"mine"))
    (local / "lost").unlink()
    assert sorted(files.pull(local)["conflicts"]) == ["a.txt", "clash", "removed"]
    assert read(local) == {
        **dict.fromkeys(["a.txt", "edited", "removed", "clash"], b"mine"),
        **dict.fromkeys(["a.conflict-v2.txt", "clash.conflict-v2"], b"theirs"),
        "dir/b.txt": b"b",
        "lost": b"0",
    }
    assert not (local / "old").exists()
    assert files.pull(local)["conflicts"] == files.push(local)["conflicts"] == []
    assert driver.files() == read(local)


@pytest.mark.usefixtures("on_any_system")
def test_an_edit_during_the_download_is_kept(files, local):
    files.push(local)
    files.write("a.txt", b"theirs")
    files.pull(local, progress=lambda *_: (local / "a.txt").write_bytes(b"mine"))
    assert (read(local)["a.txt"], read(local)["a.conflict-v2.txt"]) == (b"mine", b"theirs")


@pytest.mark.usefixtures("on_any_system")
def test_a_file_that_is_made_during_the_download_is_kept(files, driver, other_local):
    driver.push({"new/a": b"theirs"})
    pulled = files.pull(
        other_local, progress=lambda *_: (other_local / "new/a").write_bytes(b"mine")
    )
    assert pulled["conflicts"] == ["new/a"]
    assert read(other_local) == {"new/a": b"mine", "new/a.conflict-v1": b"theirs"}


@pytest.mark.usefixtures("on_any_system")
def test_a_file_that_arrives_damaged_leaves_nothing(files, driver, other_local, monkeypatch):
    driver.push({"a": b"stored"})
    damaged = [(driver.entries()[b"a"], iter([b"stoned"]))]
    monkeypatch.setattr(Remote, "download", lambda *_, **__: damaged)
    with pytest.raises(Damaged, match="a arrived with other content"):
        files.pull(other_local)
    assert describe(other_local) == {}


@pytest.mark.usefixtures("on_any_system")
def test_large_files_download_in_parallel_with_small_ones(files, local, other_local):
    make(local, {"dir/large \udcff?#": os.urandom(LARGE + 1), "large": os.urandom(LARGE)})
    make(local, {f"dir/{n}": b"small" for n in range(300)})
    (local / "large").chmod(0o666)  # More than the umask allows.
    files.push(local)
    files.write("large", b"of a later version")
    reports = []

    def progress(done, total):
        reports.append((done, total, threading.current_thread()))

    assert counts(files.pull(other_local, version=1, progress=progress)) == (304, 0, 0)
    assert describe(other_local) == describe(local)
    size = sum(map(len, read(local).values()))
    assert {report[1:] for report in reports} == {(size, threading.current_thread())}
    done = [report[0] for report in reports]
    assert (done, done[-1]) == (sorted(done), size)


@pytest.mark.usefixtures("on_any_system")
def test_an_interrupted_pull_leaves_no_part_of_a_large_file(
    files, driver, other_local, monkeypatch
):
    driver.push({"large": bytes(LARGE), "small": b"small"})
    begun, answering = threading.Event(), threading.Event()

    def stalling(*_, **__):
        yield b"\0"
        begun.set()
        assert answering.wait(60)
        yield bytes(LARGE - 1)

    def interrupt(*_):
        assert begun.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(Remote, "content", stalling)
    with pytest.raises(KeyboardInterrupt):
        files.pull(other_local, progress=interrupt)
    assert describe(other_local) == {}
    answering.set()
    eventually(lambda: "large-files" not in [thread.name for thread in threading.enumerate()])
    assert describe(other_local) == {}


def test_a_pulled_large_file_is_hashed_the_slow_way_by_one_push(
    files, driver, other_local, monkeypatch
):
    driver.push({"large": bytes(LARGE)})
    files.pull(other_local)
    assert counts(files.push(other_local)) == (0, 0, 0)
    monkeypatch.setattr(Digests, "new", None)
    assert counts(files.push(other_local)) == (0, 0, 0)


@pytest.mark.parametrize("permanent", [False, True])
def test_a_large_file_download_that_fails_is_resumed_or_reported(
    files, driver, other_local, monkeypatch, permanent
):
    large = os.urandom(LARGE)
    driver.push({"large": large})
    last = view(open_store(*driver.at), "default").node(b"large").chunks[-1]
    fetch, failed = Reader.fetch, []

    def failing(reader, chunks):
        if last in chunks and (permanent or not failed):
            failed.append(last)
            raise Damaged("A pack is cut off.") if permanent else Unavailable("The store is away.")
        return fetch(reader, chunks)

    monkeypatch.setattr(Reader, "fetch", failing)
    with pytest.raises(Damaged, match="A pack is cut off") if permanent else nullcontext():
        files.pull(other_local)
    assert failed
    assert read(other_local) == ({} if permanent else {"large": large})


def test_a_pull_never_writes_through_a_link(files, local, other_local, tmp_path):
    outside = make(tmp_path / "outside", {"x": b"safe"})
    (local / "link").symlink_to(outside)
    files.push(local)
    files.pull(other_local)
    (local / "link").unlink()
    files.push(make(local, {"link/x": b"evil", "mine/x": b"evil"}))
    (other_local / "mine").symlink_to(outside)
    assert "mine was not written" in files.pull(other_local)["warnings"][0]
    assert (other_local / "link/x").read_bytes() == b"evil"

    shutil.rmtree(other_local / "link")
    (other_local / "link").symlink_to(outside)
    (outside / "x").write_bytes(b"evil")
    files.pull(other_local, version=1)
    assert read(outside) == {"x": b"evil"}


def test_a_pull_distrusts_the_servers_paths(files, driver, other_local, tmp_path, monkeypatch):
    driver.push({"a": b"1"})
    entry = driver.entries()[b"a"]
    hostile = {p: replace(entry, path=p) for p in (b"../out", b"/abs", b".MidWatch/x")}
    monkeypatch.setattr(Remote, "manifest", lambda *_, **__: (1, hostile))
    assert len(files.pull(other_local)["warnings"]) == 3
    assert read(tmp_path) == {}


@pytest.mark.parametrize("path", [rb"..\x", b"C:x", b"d/NUL.txt", b"trailing.", b"MIDWAT~1/x"])
def test_windows_gets_no_name_that_it_would_read_as_another(path):
    assert is_safe_path(path, windows=False)
    assert not is_safe_path(path, windows=True)
    assert is_safe_path(b"dir/console.txt", windows=True)


def test_what_a_failed_run_left_can_be_pulled_and_pushed(files, driver, local, other_local):
    files.push(local)
    job = driver.start()
    job.guest.write("a.txt", b"half")
    job.guest.write("more", b"half")
    job.end(keep=False)
    files.pull(other_local, run=job.run.id)
    assert read(other_local) == {"a.txt": b"half", "more": b"half", "dir/b.txt": b"b"}
    assert counts(files.push(other_local)) == (1, 1, 0)


def test_a_pulled_run_does_not_undo_what_others_did_meanwhile(files, driver, local, other_local):
    files.push(local)
    job = driver.start()
    driver.push({"dir/b.txt": b"person", "new": b"person"})
    job.guest.write("a.txt", b"run")
    job.end()
    files.pull(other_local, run=job.run.id)
    assert counts(files.push(other_local, delete=True)) == (0, 0, 0)
    assert files.push(make(other_local, {"dir/b.txt": b"mine"}))["conflicts"] == ["dir/b.txt"]


def test_a_failed_runs_deletions_can_be_pushed_after_a_prune(files, driver, local, other_local):
    files.push(local)
    job = driver.start()
    job.guest.remove("dir")
    job.guest.write("a.txt", b"half")
    driver.push({"new": b"person"})
    assert prune.prune(*driver.at, timedelta())["versions"] == 1
    job.end(keep=False)
    files.pull(other_local, run=job.run.id)
    assert files.push(other_local, delete=True)["conflicts"] == []
    assert driver.files() == {"a.txt": b"half", "new": b"person"}


@pytest.mark.parametrize(("later", "first"), [(0, "pull"), (1, "pull"), (2, "pull"), (1, "push")])
def test_work_that_a_restore_lost_survives_in_a_folder(
    files, driver, local, tmp_path, later, first
):
    files.push(local)
    backup.back_up(driver.ctx, tmp_path / "copy")
    newer = {"a.txt": b"newer", "only-here": b"newer"}
    files.push(make(local, newer))
    old = driver.ctx.settings
    values = {"s3_bucket": f"{old.s3_bucket}-2", "database_url": f"sqlite:///{tmp_path}/db"}
    with open_context(type(old)(**dict(old) | values)) as ctx:
        backup.restore(ctx, tmp_path / "copy")
        restored = WorkspaceDriver(ctx, driver.tenant)
        for n in range(later):
            restored.push({"dir/b.txt": b"since %d" % n})
        expected = restored.files()
        with serving(ctx, driver.tenant, tmp_path) as cli:
            getattr(cli.client.files, first)(local)
            cli.client.files.push(local, delete=True)
        assert restored.files().items() >= newer.items()
        assert set(restored.files().values()) >= set(expected.values())


def test_only_delete_lets_a_file_replace_a_folder(files, driver, local, other_local):
    files.push(local)
    shutil.rmtree(local / "dir")
    (local / "dir").symlink_to("elsewhere")
    for folder in (local, make(other_local, {"dir": b"a file"})):
        with pytest.raises(Invalid, match="dir is a folder in the workspace"):
            files.push(folder)
    (other_local / "dir").unlink()
    os.mkfifo(other_local / "dir")
    files.push(other_local)
    assert driver.files() == {"a.txt": b"a", "dir/b.txt": b"b"}
    assert counts(files.push(local, delete=True)) == (1, 0, 1)


def test_ignore_rules_are_read_only_from_a_file(files, local, other_local, tmp_path):
    (local / ".midwatchignore").symlink_to(make(tmp_path, {"rules": b"*"}) / "rules")
    assert counts(files.push(local)) == (3, 0, 0)
    assert (
        files.push(make(other_local, {".midwatchignore/x": b""}), workspace="other")["added"] == 1
    )


def test_ignored_paths_are_not_pushed_or_deleted(files, driver, local):
    files.push(make(local, {"old.log": b"1"}))
    (local / "old.log").unlink()
    make(
        local,
        {".midwatchignore": "*.log\r\nbuild/\r\n".encode("utf-16"), "build/x": b"", "n.log": b""},
    )
    assert counts(files.push(local, delete=True)) == (1, 0, 0)
    assert "old.log" in driver.files()
    assert counts(files.push(make(local.parent / "other", {"x.log": b"", "x": b""}))) == (1, 0, 0)


def test_limits_are_refused_before_anything_is_sent(files, driver, local, monkeypatch):
    with pytest.raises(Invalid, match="not a folder"):
        files.push(local / "a.txt")
    make(local, {"d/" * 64 + "x": b""})
    with pytest.raises(Invalid, match="over 64 levels deep"):
        files.push(local)
    shutil.rmtree(local / "d")
    with open(local / "sparse", "wb") as file:
        file.truncate(paths.MAX_FILE_SIZE + 1)
    with pytest.raises(OverLimit, match="over 64GiB"):
        files.push(local)
    monkeypatch.setattr(paths, "MAX_ENTRIES", 2)
    with pytest.raises(OverLimit, match="at most 2 files"):
        files.push(local)
    with pytest.raises(Invalid, match="over 255 bytes"):
        files.write("n" * 256, b"")
    assert not list(driver.ctx.bucket.list("tenants/"))


def test_watch_keeps_both_sides_in_sync_and_stops_at_a_bulk_delete(files, driver, local):
    driver.push({"a.txt": b"theirs"} | {f"many/{n}": b"" for n in range(25)})
    stop, errors = threading.Event(), []

    def watch():
        try:
            list(files.watch(local, stop=stop))
        except Conflict as error:
            errors.append(str(error))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        eventually(lambda: driver.files().get("a.conflict-v1.txt") == b"theirs")
        make(local, {"new/local": b"1", "bad\udcff": b"2"})
        (local / "dir/b.txt").unlink()
        eventually(
            lambda: (
                {"new/local", r"bad\xff"}
                == driver.files().keys() & {"new/local", r"bad\xff", "dir/b.txt"}
            )
        )
        driver.push({"remote": b"3", "new/local": None})
        eventually(lambda: (local / "remote").exists() and not (local / "new/local").exists())
        (local / "many").rename(local.parent / "many")
        eventually(lambda: errors)
    finally:
        stop.set()
        thread.join()
    assert "push --delete" in errors[0]
    assert "many/0" in driver.files()
