"""A `.git` folder that two sides change, made and judged by git itself."""

import os
import re
import subprocess

import pytest

from tests.workspaces.folders import make, read

IDENTITY = ["-c", "user.name=Ada", "-c", "user.email=ada@example.test"]


def git(folder, command):
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    argv = ["git", *IDENTITY, *command.replace("'", "").split()]
    return subprocess.run(
        argv, cwd=folder, env=env, check=True, capture_output=True
    ).stdout.decode()


def commit(folder, name):
    make(folder, {name: name.encode()})
    git(folder, f"add {name}")
    git(folder, f"commit -m {name}")


def history(folder, revision="HEAD"):
    git(folder, "fsck")
    assert git(folder, "diff --cached --name-status") == ""
    return git(folder, f"log --format=%s {revision}").split()


def other_side(folder, warnings):
    """Follow the warning's advice, and give the branch that it fetches."""
    [warning] = warnings
    git(folder, re.search("`git (.*)`", warning)[1])
    return history(folder, "other/night")


@pytest.fixture
def local(files, tmp_path):
    (folder := tmp_path / "here").mkdir()
    git(folder, "init -b main --template=")
    commit(folder, "first")
    files.push(folder)
    return folder


@pytest.fixture
def start_job(driver, tmp_path):
    """A run whose sandbox has committed on a branch, or has done what `work` does."""

    def start(work=None, **spec):
        job = driver.start(**spec)
        folder = make(tmp_path / job.run.id, job.guest.files())
        if work:
            work(folder)
        else:
            git(folder, "checkout -b night")
            commit(folder, "job")
        for path in job.guest.files().keys() - read(folder).keys():
            job.guest.remove(path)
        for path, content in read(folder).items():
            if job.guest.files().get(path) != content:
                job.guest.write(path, content)
        return job

    return start


def test_a_pull_leaves_a_local_commit_whole_and_the_next_push_sends_it(
    files, local, start_job, tmp_path
):
    start_job().end()
    commit(local, "mine")
    pulled = files.pull(local)
    assert (pulled["conflicts"], history(local)) == ([".git"], ["mine", "first"])
    assert (local / "job").read_text() == "job"
    assert files.pull(local)["conflicts"] == []
    assert other_side(local, pulled["warnings"]) == ["job", "first"]

    assert files.push(local)["conflicts"] == []
    files.pull(fresh := tmp_path / "fresh")
    assert read(fresh) == read(local)


def test_a_push_after_a_run_keeps_the_runs_repository_beside_its_own(files, local, start_job):
    run = start_job().end()
    commit(local, "mine")
    pushed = files.push(local)
    assert (pushed["conflicts"], files.pull(local)["conflicts"]) == ([".git"], [])
    assert (local / f".git.conflict-{run.id}/HEAD").read_text() == "ref: refs/heads/night\n"
    assert history(local) == ["mine", "first"]
    assert other_side(local, pushed["warnings"]) == ["job", "first"]


@pytest.mark.parametrize("sync", ["end", "live"])
def test_a_run_after_a_push_keeps_its_repository_beside_the_persons(files, local, start_job, sync):
    job = start_job(sync=sync)
    commit(local, "mine")
    files.push(local)
    run = job.end()
    assert (run.files["conflicts"], files.pull(local)["conflicts"]) == ([".git"], [])
    assert history(local) == ["mine", "first"]
    assert other_side(local, run.warnings) == ["job", "first"]


def test_changes_to_different_files_of_a_repository_are_not_mixed_either(files, local, start_job):
    job = start_job(lambda folder: git(folder, "branch night"))
    git(local, "tag release")
    files.push(local)
    assert job.end().files["conflicts"] == [".git"]


def test_looking_is_no_change_but_staging_is(files, local, start_job):
    def look(folder):
        before = (folder / ".git/index").read_bytes()
        os.utime(folder / "first", (1, len(git(folder, "log"))))
        git(folder, "status")
        assert (folder / ".git/index").read_bytes() != before

    start_job().end()
    look(local)
    assert (files.push(local)["conflicts"], files.pull(local)["conflicts"]) == ([], [])
    assert history(local) == ["job", "first"]

    job = start_job(look)
    commit(local, "mine")
    files.push(local)
    assert (job.end().files["conflicts"], files.pull(local)["conflicts"]) == ([], [])
    assert history(local) == ["mine", "job", "first"]

    start_job(lambda folder: commit(folder, "more")).end()
    git(local, "rm --cached first")
    assert files.pull(local)["conflicts"] == [".git"]
    assert git(local, "diff --cached --name-status").split() == ["D", "first"]


def test_what_git_deleted_is_not_brought_back_and_is_pushed_without_asking(files, local, tmp_path):
    commit(local, "second")
    git(local, "gc")
    files.pull(local)
    files.push(local)
    files.pull(fresh := tmp_path / "fresh")
    assert history(local) == history(fresh) == ["second", "first"]


def test_a_changed_repository_wins_whole_over_its_deletion(files, local, start_job):
    job = start_job()
    (local / ".git").rename(local.parent / "gone")
    files.push(local, delete=True)
    assert job.end().files["conflicts"] == [".git"]
    files.pull(local)
    assert history(local) == ["job", "first"]


def test_undo_reverts_a_repository_whole_or_not_at_all(cli, files, local, start_job):
    assert cli.client.runs.undo(start_job().end().id)["conflicts"] == []
    files.pull(local)
    assert history(local) == ["first"]
    run = start_job().end()
    files.pull(local)
    git(local, "tag later")
    files.push(local)
    assert cli.client.runs.undo(run.id)["conflicts"] == [".git"]
    files.pull(local)
    assert (history(local, "later"), (local / "job").exists()) == (["job", "first"], False)
