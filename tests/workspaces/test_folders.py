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
from midwatch.client.folder.disk import fits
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
from tests.workspaces.desk import Desk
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
def here(tmp_path):
    return make(tmp_path / "here", {"a.txt": b"a", "dir/b.txt": b"b"})


@pytest.fixture
def there(tmp_path):
    return tmp_path / "there"


@pytest.fixture(params=["Linux", "elsewhere"])
def on_any_system(request, monkeypatch):
    """Only Linux can write a file before it has a name."""
    if request.param == "elsewhere":
        monkeypatch.setattr(disk, "_NAMELESS", 0)


@pytest.mark.usefixtures("on_any_system")
def test_a_folder_comes_back_as_it_was(files, here, there):
    make(here, {name: os.fsencode(name) for name in ODD_NAMES})
    make(here, {"run.sh": b"#!/bin/sh", "empty": b"", "big": os.urandom(3 * MiB + 1), "ro/x": b"x"})
    (here / "run.sh").chmod(0o755)
    (here / "ro").chmod(0o555)
    (here / "nothing").mkdir(0o700)
    (here / "passwd").symlink_to("/etc/passwd")
    (here / "dir/up").symlink_to("../../x")
    os.link(here / "a.txt", here / "hard")
    os.utime(here / "a.txt", ns=(0, 1_234_567_890_123_456_789))
    expected = describe(here)
    os.mkfifo(here / "pipe")

    pushed = files.push(here)
    assert pushed["warnings"] == ["pipe is a FIFO, socket or device; left out."]
    assert counts(files.pull(there)) == counts(pushed) == (17, 0, 0)
    assert describe(there) == expected
    for file in files.ls():
        if file["kind"] == "file":
            assert (
                files.read(file["path"]) == expected[os.fsdecode(paths.from_text(file["path"]))][0]
            )
    for again in (files.push(here), files.push(there), files.pull(there)):
        assert (again["version"], counts(again)) == (1, (0, 0, 0))


@pytest.mark.usefixtures("on_any_system")
def test_a_read_only_folder_is_updated_and_stays_read_only(files, here, there):
    for name in ("first", "second"):
        (here / "dir").chmod(0o755)
        next((here / "dir").iterdir()).rename(here / "dir" / name)
        (here / "dir").chmod(0o555)
        files.push(here, delete=True)
        files.pull(there)
    assert describe(there) == describe(here)


@pytest.mark.parametrize("size", [1, 5 * MiB])
def test_an_edit_that_keeps_size_and_time_is_pushed(files, here, size):
    files.push(make(here, {"a.txt": b"a" * size}))
    before = (here / "a.txt").stat()
    with open(here / "a.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0:1] = b"z"
    os.utime(here / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(files.push(here)) == (0, 1, 0)
    assert files.read("a.txt") == b"z" + b"a" * (size - 1)


def test_only_delete_removes_and_only_what_the_folder_had(files, desk, here):
    files.push(here)
    files.write("from-a-run", b"r")
    shutil.rmtree(here / "dir")
    assert files.push(here)["version"] == 2
    assert counts(files.push(here, delete=True)) == (0, 0, 1)
    assert desk.entries().keys() == {b"a.txt", b"from-a-run"}


def test_a_folder_with_no_past_overwrites_and_can_mirror(files, desk, here, there, tmp_path):
    files.push(here)
    assert counts(files.push(make(there, {"a.txt": b"new"}))) == (0, 1, 0)
    files.push(make(tmp_path / "third", {"dir": b"a file now"}), delete=True)
    assert desk.files() == {"dir": b"a file now"}


def test_a_stale_folder_does_not_undo_a_run(files, desk, here):
    files.push(make(here, {"both.txt": b"0", "gone": b"0"}))
    job = desk.start()
    for path in ("a.txt", "both.txt", "dir/b.txt", "new"):
        job.guest.write(path, b"run")
    job.guest.remove("gone")
    job.end()
    make(here, {"both.txt": b"mine"})
    (here / "dir/b.txt").unlink()
    assert files.push(here, delete=True)["conflicts"] == ["dir/b.txt", "both.txt"]
    merged = dict.fromkeys(["a.txt", f"both.conflict-{job.run.id}.txt", "dir/b.txt", "new"], b"run")
    assert desk.files() == merged | {"both.txt": b"mine"}
    files.pull(here)
    assert read(here) == desk.files()


@pytest.mark.usefixtures("on_any_system")
def test_a_pull_keeps_local_edits(files, desk, here):
    files.push(make(here, {"edited": b"0", "doomed": b"0", "old/x": b"0", "lost": b"0"}))
    desk.push({"a.txt": b"theirs", "doomed": None, "old/x": None, "old": None, "clash": b"theirs"})
    make(here, dict.fromkeys(["a.txt", "edited", "doomed", "clash"], b"mine"))
    (here / "lost").unlink()
    assert sorted(files.pull(here)["conflicts"]) == ["a.txt", "clash", "doomed"]
    assert read(here) == {
        **dict.fromkeys(["a.txt", "edited", "doomed", "clash"], b"mine"),
        **dict.fromkeys(["a.conflict-v2.txt", "clash.conflict-v2"], b"theirs"),
        "dir/b.txt": b"b",
        "lost": b"0",
    }
    assert not (here / "old").exists()
    assert files.pull(here)["conflicts"] == files.push(here)["conflicts"] == []
    assert desk.files() == read(here)


@pytest.mark.usefixtures("on_any_system")
def test_an_edit_during_the_download_is_kept(files, here):
    files.push(here)
    files.write("a.txt", b"theirs")
    files.pull(here, progress=lambda *_: (here / "a.txt").write_bytes(b"mine"))
    assert (read(here)["a.txt"], read(here)["a.conflict-v2.txt"]) == (b"mine", b"theirs")


@pytest.mark.usefixtures("on_any_system")
def test_a_file_that_is_made_during_the_download_is_kept(files, desk, there):
    desk.push({"new/a": b"theirs"})
    pulled = files.pull(there, progress=lambda *_: (there / "new/a").write_bytes(b"mine"))
    assert pulled["conflicts"] == ["new/a"]
    assert read(there) == {"new/a": b"mine", "new/a.conflict-v1": b"theirs"}


@pytest.mark.usefixtures("on_any_system")
def test_a_file_that_arrives_damaged_leaves_nothing(files, desk, there, monkeypatch):
    desk.push({"a": b"stored"})
    damaged = [(desk.entries()[b"a"], iter([b"stoned"]))]
    monkeypatch.setattr(Remote, "download", lambda *_, **__: damaged)
    with pytest.raises(Damaged, match="a arrived with other content"):
        files.pull(there)
    assert describe(there) == {}


@pytest.mark.usefixtures("on_any_system")
def test_large_files_come_beside_the_small_ones(files, here, there):
    make(here, {"dir/large \udcff?#": os.urandom(LARGE + 1), "large": os.urandom(LARGE)})
    make(here, {f"dir/{n}": b"small" for n in range(300)})
    (here / "large").chmod(0o666)  # More than the umask allows.
    files.push(here)
    files.write("large", b"of a later version")
    reports = []

    def progress(done, total):
        reports.append((done, total, threading.current_thread()))

    assert counts(files.pull(there, version=1, progress=progress)) == (304, 0, 0)
    assert describe(there) == describe(here)
    size = sum(map(len, read(here).values()))
    assert {report[1:] for report in reports} == {(size, threading.current_thread())}
    done = [report[0] for report in reports]
    assert (done, done[-1]) == (sorted(done), size)


@pytest.mark.usefixtures("on_any_system")
def test_an_interrupted_pull_leaves_no_part_of_a_large_file(files, desk, there, monkeypatch):
    desk.push({"large": bytes(LARGE), "small": b"small"})
    begun, answering = threading.Event(), threading.Event()

    def falling_silent(*_, **__):
        yield b"\0"
        begun.set()
        assert answering.wait(60)
        yield bytes(LARGE - 1)

    def interrupt(*_):
        assert begun.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(Remote, "content", falling_silent)
    with pytest.raises(KeyboardInterrupt):
        files.pull(there, progress=interrupt)
    assert describe(there) == {}
    answering.set()
    eventually(lambda: "large-files" not in [thread.name for thread in threading.enumerate()])
    assert describe(there) == {}


def test_a_pulled_large_file_is_hashed_the_slow_way_by_one_push(files, desk, there, monkeypatch):
    desk.push({"large": bytes(LARGE)})
    files.pull(there)
    assert counts(files.push(there)) == (0, 0, 0)
    monkeypatch.setattr(Digests, "new", None)
    assert counts(files.push(there)) == (0, 0, 0)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_large_file_that_breaks_off_is_resumed_or_explained(
    files, desk, there, monkeypatch, lasting
):
    large = os.urandom(LARGE)
    desk.push({"large": large})
    last = view(open_store(*desk.at), "default").node(b"large").chunks[-1]
    fetch, failed = Reader.fetch, []

    def failing(reader, chunks):
        if last in chunks and (lasting or not failed):
            failed.append(last)
            raise Damaged("A pack is cut off.") if lasting else Unavailable("The store is away.")
        return fetch(reader, chunks)

    monkeypatch.setattr(Reader, "fetch", failing)
    with pytest.raises(Damaged, match="A pack is cut off") if lasting else nullcontext():
        files.pull(there)
    assert failed
    assert read(there) == ({} if lasting else {"large": large})


def test_a_pull_never_writes_through_a_link(files, here, there, tmp_path):
    outside = make(tmp_path / "outside", {"x": b"safe"})
    (here / "link").symlink_to(outside)
    files.push(here)
    files.pull(there)
    (here / "link").unlink()
    files.push(make(here, {"link/x": b"evil", "mine/x": b"evil"}))
    (there / "mine").symlink_to(outside)
    assert "mine was not written" in files.pull(there)["warnings"][0]
    assert (there / "link/x").read_bytes() == b"evil"

    shutil.rmtree(there / "link")
    (there / "link").symlink_to(outside)
    (outside / "x").write_bytes(b"evil")
    files.pull(there, version=1)
    assert read(outside) == {"x": b"evil"}


def test_a_pull_distrusts_the_servers_paths(files, desk, there, tmp_path, monkeypatch):
    desk.push({"a": b"1"})
    entry = desk.entries()[b"a"]
    hostile = {p: replace(entry, path=p) for p in (b"../out", b"/abs", b".MidWatch/x")}
    monkeypatch.setattr(Remote, "manifest", lambda *_, **__: (1, hostile))
    assert len(files.pull(there)["warnings"]) == 3
    assert read(tmp_path) == {}


@pytest.mark.parametrize("path", [rb"..\x", b"C:x", b"d/NUL.txt", b"trailing.", b"MIDWAT~1/x"])
def test_windows_gets_no_name_that_it_would_read_as_another(path):
    assert fits(path, windows=False)
    assert not fits(path, windows=True)
    assert fits(b"dir/console.txt", windows=True)


def test_what_a_failed_run_left_can_be_pulled_and_pushed(files, desk, here, there):
    files.push(here)
    job = desk.start()
    job.guest.write("a.txt", b"half")
    job.guest.write("more", b"half")
    job.end(keep=False)
    files.pull(there, run=job.run.id)
    assert read(there) == {"a.txt": b"half", "more": b"half", "dir/b.txt": b"b"}
    assert counts(files.push(there)) == (1, 1, 0)


def test_a_pulled_run_does_not_undo_what_others_did_meanwhile(files, desk, here, there):
    files.push(here)
    job = desk.start()
    desk.push({"dir/b.txt": b"person", "new": b"person"})
    job.guest.write("a.txt", b"run")
    job.end()
    files.pull(there, run=job.run.id)
    assert counts(files.push(there, delete=True)) == (0, 0, 0)
    assert files.push(make(there, {"dir/b.txt": b"mine"}))["conflicts"] == ["dir/b.txt"]


def test_a_failed_runs_deletions_can_be_pushed_after_a_prune(files, desk, here, there):
    files.push(here)
    job = desk.start()
    job.guest.remove("dir")
    job.guest.write("a.txt", b"half")
    desk.push({"new": b"person"})
    assert prune.prune(*desk.at, timedelta())["versions"] == 1
    job.end(keep=False)
    files.pull(there, run=job.run.id)
    assert files.push(there, delete=True)["conflicts"] == []
    assert desk.files() == {"a.txt": b"half", "new": b"person"}


@pytest.mark.parametrize(("later", "first"), [(0, "pull"), (1, "pull"), (2, "pull"), (1, "push")])
def test_work_that_a_restore_lost_survives_in_a_folder(files, desk, here, tmp_path, later, first):
    files.push(here)
    backup.back_up(desk.ctx, tmp_path / "copy")
    newer = {"a.txt": b"newer", "only-here": b"newer"}
    files.push(make(here, newer))
    old = desk.ctx.settings
    values = {"s3_bucket": f"{old.s3_bucket}-2", "database_url": f"sqlite:///{tmp_path}/db"}
    with open_context(type(old)(**dict(old) | values)) as ctx:
        backup.restore(ctx, tmp_path / "copy")
        restored = Desk(ctx, desk.tenant)
        for n in range(later):
            restored.push({"dir/b.txt": b"since %d" % n})
        expected = restored.files()
        with serving(ctx, desk.tenant, tmp_path) as cli:
            getattr(cli.client.files, first)(here)
            cli.client.files.push(here, delete=True)
        assert restored.files().items() >= newer.items()
        assert set(restored.files().values()) >= set(expected.values())


def test_only_delete_lets_a_file_replace_a_folder(files, desk, here, there):
    files.push(here)
    shutil.rmtree(here / "dir")
    (here / "dir").symlink_to("elsewhere")
    for folder in (here, make(there, {"dir": b"a file"})):
        with pytest.raises(Invalid, match="dir is a folder in the workspace"):
            files.push(folder)
    (there / "dir").unlink()
    os.mkfifo(there / "dir")
    files.push(there)
    assert desk.files() == {"a.txt": b"a", "dir/b.txt": b"b"}
    assert counts(files.push(here, delete=True)) == (1, 0, 1)


def test_ignore_rules_are_read_only_from_a_file(files, here, there, tmp_path):
    (here / ".midwatchignore").symlink_to(make(tmp_path, {"rules": b"*"}) / "rules")
    assert counts(files.push(here)) == (3, 0, 0)
    assert files.push(make(there, {".midwatchignore/x": b""}), workspace="other")["added"] == 1


def test_ignored_paths_are_not_pushed_or_deleted(files, desk, here):
    files.push(make(here, {"old.log": b"1"}))
    (here / "old.log").unlink()
    make(
        here,
        {".midwatchignore": "*.log\r\nbuild/\r\n".encode("utf-16"), "build/x": b"", "n.log": b""},
    )
    assert counts(files.push(here, delete=True)) == (1, 0, 0)
    assert "old.log" in desk.files()
    assert counts(files.push(make(here.parent / "other", {"x.log": b"", "x": b""}))) == (1, 0, 0)


def test_limits_are_refused_before_anything_is_sent(files, desk, here, monkeypatch):
    with pytest.raises(Invalid, match="not a folder"):
        files.push(here / "a.txt")
    make(here, {"d/" * 64 + "x": b""})
    with pytest.raises(Invalid, match="over 64 levels deep"):
        files.push(here)
    shutil.rmtree(here / "d")
    with open(here / "sparse", "wb") as file:
        file.truncate(paths.MAX_FILE_SIZE + 1)
    with pytest.raises(OverLimit, match="over 64GiB"):
        files.push(here)
    monkeypatch.setattr(paths, "MAX_ENTRIES", 2)
    with pytest.raises(OverLimit, match="at most 2 files"):
        files.push(here)
    with pytest.raises(Invalid, match="over 255 bytes"):
        files.write("n" * 256, b"")
    assert not list(desk.ctx.bucket.list("tenants/"))


def test_watch_keeps_both_sides_in_step_and_stops_at_a_bulk_delete(files, desk, here):
    desk.push({"a.txt": b"theirs"} | {f"many/{n}": b"" for n in range(25)})
    stop, errors = threading.Event(), []

    def watch():
        try:
            list(files.watch(here, stop=stop))
        except Conflict as error:
            errors.append(str(error))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        eventually(lambda: desk.files().get("a.conflict-v1.txt") == b"theirs")
        make(here, {"new/local": b"1", "bad\udcff": b"2"})
        (here / "dir/b.txt").unlink()
        eventually(
            lambda: (
                {"new/local", r"bad\xff"}
                == desk.files().keys() & {"new/local", r"bad\xff", "dir/b.txt"}
            )
        )
        desk.push({"remote": b"3", "new/local": None})
        eventually(lambda: (here / "remote").exists() and not (here / "new/local").exists())
        (here / "many").rename(here.parent / "many")
        eventually(lambda: errors)
    finally:
        stop.set()
        thread.join()
    assert "push --delete" in errors[0]
    assert "many/0" in desk.files()
