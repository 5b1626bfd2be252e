from datetime import timedelta

import pytest

from midwatch.model.access import Caller, Role
from midwatch.model.errors import Forbidden, Invalid, NotFound
from midwatch.model.files.entry import Entry, Kind
from midwatch.model.files.transfer import Item, encode
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import edits, history, prune, reads
from midwatch.storage.packs import Packs
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.folders import make, read
from tests.workspaces.guests import file_entry


def test_the_commands_show_and_undo_a_files_history(cli, tmp_path):
    folder = make(tmp_path / "data", {"a.txt": b"one\ntwo\n", "dir/b.bin": b"\0\xff"})
    pushed = cli("files", "push", "data", "-w", "w", json=True)
    assert pushed.items() >= {"version": 1, "added": 2, "changed": 0, "deleted": 0}.items()
    assert pushed["stored_bytes"] > 0
    (folder / "dir/b.bin").unlink()
    make(folder, {"a.txt": b"one\n\x1b[2J"})
    output = cli("files", "push", "data", "-w", "w", "--delete").stdout
    assert output == "Version 2: 1 changed, 1 deleted.\n"

    assert cli("files", "diff", 1, 2, "-w", "w").stdout.splitlines() == [
        "changed a.txt",
        "--- a/a.txt",
        "+++ b/a.txt",
        "@@ -1,2 +1,2 @@",
        " one",
        "-two",
        r"+\x1b[2J",
        r"\ No newline at end of file",
        "deleted dir/b.bin",
        "(binary, or too large to compare)",
    ]
    assert (
        cli("files", "restore", "--version", 1, "dir/b.bin", "-w", "w", json=True)["version"] == 3
    )
    assert cli("files", "cat", "dir/b.bin", "-w", "w", text=False).stdout == b"\0\xff"
    log = cli("files", "log", "dir/b.bin", "-w", "w", json=True)
    entries = [(v["version"], v["action"], v["added"], v["deleted"]) for v in log]
    assert entries == [(3, "restore", 1, 0), (2, "push", 0, 1), (1, "push", 1, 0)]
    assert [f["path"] for f in cli("files", "ls", "--version", 2, "-w", "w", json=True)] == [
        "a.txt"
    ]
    cli("files", "pull", "old", "--version", 1, "-w", "w")
    assert read(tmp_path / "old") == {"a.txt": b"one\ntwo\n", "dir/b.bin": b"\0\xff"}
    assert (
        "Version 9 of the workspace w does not exist"
        in cli("files", "ls", "--version", 9, "-w", "w", code=1).stderr
    )

    assert "Read 3 versions" in cli("files", "verify").stdout
    assert "Removed 0 versions" in cli("files", "prune", "--keep", "30d", "--all").stdout
    assert cli("files", "prune", "--keep", "0s", "-w", "w", json=True)["versions"] == 2
    assert (
        cli("files", "verify", "-w", "w", json=True).items() >= {"ok": True, "versions": 1}.items()
    )


def test_a_whole_version_is_restored_as_a_new_one(driver):
    driver.push({"a": b"1", "swap/x": b"2"})
    driver.push({"a": b"3", "swap/x": None, "swap": b"file", "later/y": b"4"})
    assert edits.restore(*driver.at, 1)["version"] == 3
    assert driver.entries() == driver.entries(version=1)
    assert driver.files(version=2) == {"a": b"3", "swap": b"file", "later/y": b"4"}


def test_a_files_history_skips_the_versions_that_left_it_alone(driver, monkeypatch):
    for n in range(1, 21):
        driver.push({"dir/busy": b"%d" % n} | ({"dir/calm": b"%d" % n} if n in (3, 11) else {}))
    pack_reads, real = [], Packs.read
    monkeypatch.setattr(Packs, "read", lambda *given: pack_reads.append(1) or real(*given))
    first = history.log(*driver.at, "dir/calm", limit=1)
    assert ([v["version"] for v in first["items"]], first["next"]) == ([11], "11")
    assert len(pack_reads) <= 10
    rest = history.log(*driver.at, "dir/calm", after=first["next"])
    assert [(v["version"], v["added"]) for v in rest["items"]] == [(3, 1)]


def test_folders_and_changes_are_paged(driver):
    names = ["d/a", r"d/b\xff", "d/c", "d/sub"]
    driver.push(dict.fromkeys([*names[:3], "d/sub/x"], b"12"))
    page = reads.folder(*driver.at, "d/", limit=2)
    rest = reads.folder(*driver.at, "d", after=page["next"])
    assert [file["path"] for file in page["items"] + rest["items"]] == names
    assert rest["items"][-1].items() >= {"kind": "folder", "size": 2}.items()
    later = history.changes(*driver.at, 0, 1, after=page["next"])["items"]
    assert [(c["path"], c["change"]) for c in later] == [("d/c", "added"), ("d/sub/x", "added")]


def test_a_runs_changes_are_those_against_what_it_was_given(driver):
    driver.push({"a": b"1\n"})
    job = driver.start()
    driver.push({"other": b"2"})
    job.guest.write("a", b"3\n")
    job.end()
    [change] = history.changes(*driver.at, None, None, run=job.run.id)["items"]
    assert change["path"] == "a"
    assert history.patch(*driver.at, None, None, "a", run=job.run.id)["text"].endswith("-1\n+3\n")
    assert history.log(*driver.at)["items"][0]["run"] == job.run.id


def test_files_are_visible_only_to_their_tenant(driver, ctx, operator):
    job = driver.start()
    job.guest.write("a", b"1")
    job.end()
    other = WorkspaceDriver(ctx, accounts.create(ctx, operator, "other", "power"))
    assert other.files() == {}
    with pytest.raises(NotFound):
        other.files(run=job.run.id)
    with pytest.raises(Forbidden):
        reads.read(ctx, Caller("key", Role.OWNER, "other"), "acme", "default", "a")
    with pytest.raises(Forbidden):
        prune.prune(ctx, Caller("key", Role.DEVELOPER, "acme"), "acme", None, timedelta())


def test_a_bad_or_cut_off_push_commits_nothing(cli, driver):
    connection = cli.client.files._connection
    good = (Item(file_entry(b"good", b"1")), [b"1"])
    whole = b"".join(encode([good]))
    bodies = [b"", b"junk" * 9, whole[:-1], whole[:-6], b"".join(encode([good, good]))]
    entries = [file_entry(path, b"") for path in (b"../x", b"a//b", b"", b".midwatch/x", b"a\0")]
    for entry in [*entries, Entry(b"link", Kind.LINK, 0, 0), None]:
        bodies.append(b"".join(encode([good, (Item(entry), [])])))
    for body in bodies:
        with pytest.raises(Invalid):
            connection.call("POST", connection.path("workspaces", "default", "push"), content=body)
    assert driver.files() == {}


def test_one_file_is_uploaded_and_downloaded_as_plain_http(cli, files):
    connection = cli.client.files._connection
    files.write("dir/page.html", b"<script>")
    route = connection.path("workspaces", "default", "content")
    with connection.stream("GET", route, params={"path": "dir/page.html"}) as response:
        assert response.read() == b"<script>"
        assert response.headers["content-type"] == "application/octet-stream"
    for wrong in (
        lambda: files.read("dir"),
        lambda: files.write("dir", b""),
        lambda: files.read(""),
    ):
        with pytest.raises(Invalid, match="is a folder"):
            wrong()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_few_changed_lines_of_a_long_table_are_a_short_diff(driver, encoding):
    rows = [f"{n},item {n},{n * 7}\n" for n in range(60_000)]
    driver.push({"t.csv": "".join(rows).encode(encoding)})
    for n in (10, 30_000, 59_990):
        rows[n] = f"{n},new\n"
    driver.push({"t.csv": "".join(rows).encode(encoding)})
    lines = history.patch(*driver.at, 1, 2, "t.csv")["text"].splitlines()[2:]
    assert [line for line in lines if line[0] == "+"] == ["+10,new", "+30000,new", "+59990,new"]


def test_a_name_in_its_other_unicode_form_is_kept_with_a_warning(driver):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    assert driver.push({composed: b"1", f"in/{composed}/a": b"2"})["warnings"] == []
    for path in (decomposed, f"in/{decomposed}/b"):
        [warning] = driver.push({path: b"3"})["warnings"]
        assert f"{decomposed} exists already" in warning
    assert driver.push({decomposed: b"4"})["warnings"] == []
