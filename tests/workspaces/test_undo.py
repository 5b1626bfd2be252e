"""`undo`, and `files diff --run`."""

from datetime import timedelta

import pytest
from hypothesis import given, settings

from midwatch.model.errors import Conflict, NotFound
from midwatch.model.files.entry import Kind
from midwatch.model.files.merge import merge
from midwatch.model.files.tree import EMPTY, Change, Node, diff, walk
from midwatch.model.files.tree_editor import TreeEditor
from midwatch.model.files.undo import combined, reversal
from midwatch.service.sync.live import LiveSync
from midwatch.service.workspaces import prune
from tests.workspaces.test_merge import EDITS, TreesInMemory, contents, edited


def test_undo_reverts_only_that_run_and_reports_what_was_edited_since(cli, driver):
    driver.push({"changed": b"1\n", "dir/deleted": b"2", "edited": b"3", "other": b"4"})
    job = driver.start()
    driver.push({"other": b"meanwhile"})
    for path in ("changed", "edited", "new/added"):
        job.guest.write(path, b"job\n")
    job.guest.remove("dir")
    run = job.end().id
    driver.push({"edited": b"later", "newer": b"5"})

    assert "-1\n+job\n" in cli("files", "diff", "--run", run).stdout
    done = cli("undo", run)
    assert done.stdout == "Version 5: 1 added, 1 changed, 1 deleted.\n"
    assert "edited was changed again after the run, so it stays as it is; version 2" in done.stderr
    kept = {"edited": b"later", "other": b"meanwhile", "newer": b"5"}
    assert driver.files() == {"changed": b"1\n", "dir/deleted": b"2", **kept}
    assert b"new" not in driver.entries()
    again = cli.client.runs.undo(run)
    assert (again["version"], again["conflicts"]) == (5, ["edited"])
    assert next(cli.client.files.log())["action"] == "undo"

    prune.prune(*driver.at, timedelta())
    with pytest.raises(NotFound, match="pruned"):
        cli.client.runs.undo(run)


def test_a_file_that_the_run_only_wrote_again_is_no_clash():
    trees = TreesInMemory()
    before, after = (Node(Kind.FILE, mtime_ns=time, sha256=b"same") for time in (1, 2))
    assert reversal(trees, EMPTY, [Change(b"deleted later", before, after)]) == ([], [])


def test_what_a_run_did_not_commit_has_a_diff_but_nothing_to_undo(cli, driver):
    driver.workspace = "other"
    job = driver.start()
    job.guest.write("draft", b"text\n")
    with pytest.raises(Conflict, match="not over"):
        cli.client.runs.undo(job.run.id)
    job.end(keep=False)
    shown = cli("files", "diff", "--run", job.run.id, "--names")
    assert (shown.stdout, shown.stderr) == ("added draft\n", "These changes are not committed.\n")
    assert "either two versions" in cli("files", "diff", 1, code=2).stderr
    with pytest.raises(Conflict, match="nothing to undo"):
        cli.client.runs.undo(job.run.id)


def test_all_versions_of_a_live_run_are_undone_but_not_those_between(ctx, cli, driver):
    driver.push({"log": b"0"})
    job = driver.start(sync="live")
    for step in (b"1", b"2"):
        job.guest.write("log", step)
        LiveSync(ctx, job.attempt, job.guest).commit([b"log"])
        driver.push({"notes": step})
    job.end(keep=False)
    assert cli.client.runs.undo(job.run.id)["conflicts"] == []
    assert driver.files() == {"log": b"0", "notes": b"2"}


@settings(max_examples=400)
@given(EDITS, EDITS, EDITS)
def test_undo_moves_and_loses_nothing_that_came_later(first, job, later):
    trees = TreesInMemory()

    def applied(root, changes):
        editor = TreeEditor(trees, root)
        assert not any(merge(editor, changes, "copy").conflicts.values())
        return editor.save()

    sides = [edited(a=first), edited(a=first, b=job), edited(a=first, b=job, c=later)]
    base, left, head = (
        applied(EMPTY, [Change(path, None, Node.of(entry)) for path, entry in side.items()])
        for side in sides
    )
    made = combined(diff(trees, base, left))

    def undone(root):
        changes, clashes = reversal(trees, root, made)
        return {p: node.entry(p) for p, node in walk(trees, applied(root, changes))}, clashes

    assert undone(left) == (sides[0], [])
    result, _ = undone(head)
    was, after_job, now = map(contents, sides)
    assert not contents(result) & (after_job - was)
    for path, entry in sides[2].items():
        if (entry.sha256 or entry.target) in now - after_job:
            assert result[path] == entry
