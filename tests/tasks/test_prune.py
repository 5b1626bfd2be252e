"""A task file as the source of truth: `apply --dry-run`, `--prune`, and what `run` says."""

import subprocess

import pytest
import yaml

from midwatch.client.origin import source_of


def save(path, **tasks):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump({"tasks": tasks}))


def clone(folder, url):
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run(["git", "-C", folder, "remote", "add", "origin", url], check=True)
    return folder


def actions(applied):
    return {task["name"]: task["action"] for task in applied}


def test_a_dry_run_shows_what_would_change_and_changes_nothing(owner, temporal):
    path, client, true = owner.folder / "midwatch.yaml", owner.client, {"command": "true"}
    (owner.folder / "code").mkdir()
    (owner.folder / "code/run.sh").write_text("echo one\n")
    save(path, same=true, edited=true | {"skill": "code"}, dropped=true)
    client.tasks.apply(path)
    before = client.tasks.list(), [*client.audit.entries()]

    (owner.folder / "code/run.sh").write_text("echo two\n")
    nightly = {"schedule": "0 3 * * *", "timezone": "UTC"}
    save(path, same=true, edited=true | {"skill": "code", "retries": 2}, new=true | nightly)
    planned = owner("apply", "--dry-run", "--prune", json=True)
    expected = {"same": "unchanged", "edited": "updated", "new": "created", "dropped": "removed"}
    assert actions(planned) == expected
    printed = owner("apply", "--dry-run").stdout
    for words in ("Would update edited", "+retries: 2", "-echo one", "+echo two", "create new"):
        assert words in printed
    assert "dropped" not in printed
    assert (client.tasks.list(), [*client.audit.entries()]) == before

    applied = owner("apply", "--prune", json=True)
    assert [task["digest"] for task in applied] == [task["digest"] for task in planned]
    assert [task["name"] for task in client.tasks.list()] == ["edited", "new", "same"]

    save(path, lost=true | {"after": "absent"})
    assert "absent, which is not a task" in owner("apply", "--dry-run", code=1).stderr


def test_prune_removes_only_what_this_file_applied_last_from_any_clone(owner, temporal):
    client, true = owner.client, {"command": "true"}
    laptop = clone(owner.folder / "laptop", "git@git.example.test:team/jobs.git")
    ci = clone(owner.folder / "ci", "https://ci:hunter2@git.example.test/team/jobs")
    mine = dict.fromkeys(("kept", "dropped", "moved", "parent"), true)
    save(laptop / "midwatch.yaml", **mine, child=true | {"after": "dropped"})
    save(laptop / "other/midwatch.yaml", moved=true, neighbour=true | {"after": "parent"})
    save(owner.folder / "midwatch.yaml", outside=true)
    for folder in (laptop, laptop / "other", owner.folder):
        client.tasks.apply(folder / "midwatch.yaml")
    client.tasks.apply({"by-api": true})
    assert client.tasks.get("kept")["source"] == "git.example.test/team/jobs:midwatch.yaml"

    save(ci / "midwatch.yaml", kept=true, new=true)
    refused = owner("apply", "--prune", cwd=ci, code=1).stderr
    assert "neighbour runs after parent" in refused
    assert len(client.tasks.list()) == 8

    save(ci / "midwatch.yaml", kept=true, parent=true)
    assert "Removed child, dropped." in owner("apply", "--prune", cwd=ci).stdout
    left = [task["name"] for task in client.tasks.list()]
    assert left == ["by-api", "kept", "moved", "neighbour", "outside", "parent"]


@pytest.mark.parametrize("url", ["../jobs", "/srv/jobs.git"])
def test_a_remote_that_is_a_path_does_not_name_the_file(tmp_path, url):
    first, second = (clone(tmp_path / name, url) / "midwatch.yaml" for name in "ab")
    assert source_of(first) != source_of(second)


def test_run_says_when_the_local_file_differs_from_what_will_run(owner, temporal):
    path = owner.folder / "jobs/nightly.yaml"
    save(path, report={"command": "true"})
    [task] = owner.client.tasks.apply(path)
    owner.client.tasks.approve("report", task["digest"])
    assert owner("run", "report", "--detach", "--at", "1d").stderr == ""

    save(path, report={"command": "false"})
    said = owner("run", "report", "--detach", "--at", "1d").stderr
    assert "report in jobs/nightly.yaml differs from the approved revision" in said
    assert "`midwatch apply jobs/nightly.yaml`" in said
    owner.client.tasks.apply(path)
    assert "midwatch approve report" in owner("run", "report", "--detach", "--at", "1d").stderr
