"""The guardrail `read_first`."""

import shlex

import pytest

from midwatch.model.files.read_first import Reads
from tests.workspaces.folders import make, read
from tests.workspaces.guests import file_entry
from tests.workspaces.test_live import start
from tests.workspaces.test_runs import rejected

BLIND = {
    "truncated": "echo new > truncated",
    "read later": "echo new > 'read later'; cat 'read later'",
    "copied over": "echo new > /tmp/x; cp /tmp/x 'copied over'",
    "renamed over": "echo new > x; mv x 'renamed over'",
    "made anew": "rm 'made anew'; echo new > 'made anew'",
    "opened to update": """python3 -c 'open("opened to update", "w+").write("new\\n")'""",
    "repo/tracked": "git -C repo status; git -C repo diff; echo new > repo/tracked",
}
IN_PLACE = "import fileinput\nfor line in fileinput.input('rewritten', inplace=True): print('new')"
CAREFUL = {
    "read": "cat read; echo new > read",
    "sub/from above": "(cd repo; cat '../sub/from above'); echo new > '/workspace/sub/from above'",
    "linked": "ln -s . here; ln -s here/linked link; cat link; echo new > linked",
    "appended": "echo new >> appended",
    "edited": "sed -i s/old/new/ edited",
    "rewritten": f"python3 -c {shlex.quote(IN_PLACE)}",
    "rotated": "mv rotated rotated.1; echo new > rotated",
}
GIT = 'git() { command git -c user.name=n -c user.email=n@example.test "$@"; }'
BRANCHES = """
git init -q --bare remote; cd repo; git init -q -b main; git add .; git commit -qm one
git push -q ../remote main; git checkout -qb other
sed -i s/old/new/ merged; git commit -qam two; git checkout -q main
"""
MERGE = "cd repo; git merge -q other; git push -q ../remote main; git gc -q"


def test_only_a_blind_replacement_is_held_back(midwatch, tmp_path):
    def run(*lines, **keys):
        task = midwatch.task(command="\n".join([GIT, *lines]), **keys)
        return midwatch("run", task, json=True)

    before = {name: f"old {name}\n".encode() for name in (*BLIND, *CAREFUL, "repo/merged")}
    midwatch.client.files.push(make(tmp_path / "here", before))
    run(BRANCHES)
    enforce = {"guardrails": {"read_first": "enforce", "files": "off"}}

    record = run(*BLIND.values(), *CAREFUL.values(), MERGE, **enforce)

    assert {f["path"]: f["reason"] for f in record["files"]["rejected"]} == dict.fromkeys(
        BLIND, "not_read"
    )
    assert sorted(record["warnings"]) == [
        f"{name} was replaced, though the job had not read it." for name in sorted(BLIND)
    ]
    midwatch("files", "pull", "head")
    midwatch("files", "pull", "left", "--run", record["id"])
    head, left = read(tmp_path / "head"), read(tmp_path / "left")
    assert {name for name in before if head[name] == before[name]} == BLIND.keys()
    assert all(left[name] == b"new\n" for name in BLIND)

    # The environment is part of the event, which then does not fit gVisor's socket.
    dropping = "printf -v x %100000s; A=$x B=$x C=$x /usr/bin/true"
    record = run(dropping, BLIND["truncated"], **enforce)
    assert "dropped events" in record["warnings"][0]
    assert midwatch.client.files.read("truncated") == b"new\n"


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
