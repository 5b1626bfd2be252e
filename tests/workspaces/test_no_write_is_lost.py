"""People, runs, prunes and crashes in any order, on the real store.

Every write has content of its own. It may vanish only if someone who saw it replaced or deleted it.
"""

import shutil
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from midwatch.model.errors import MidwatchError
from midwatch.records.database import Database
from midwatch.service.workspaces import history, prune, verify
from midwatch.service.workspaces.commit import repair_markers
from midwatch.storage.bucket import Bucket
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.folders import make, read

PEOPLE = st.sampled_from(["ann", "bob"])
EDITS = st.lists(
    st.tuples(
        st.sampled_from(["a.txt", "d", "d/x", "d/y", "d/x/z"]), st.sampled_from([True, True, False])
    ),
    min_size=1,
    max_size=3,
)
CRASH = st.none() | st.integers(0, 6)


class Killed(MidwatchError):
    pass


@contextmanager
def killed_after(writes):
    """From that write on nothing is written, not even to clean up, as after `kill -9`."""
    done = count()

    def killable(real):
        def write(*given):
            if writes is not None and next(done) >= writes:
                raise Killed("killed")
            return real(*given)

        return write

    with pytest.MonkeyPatch.context() as patch, suppress(*[MidwatchError] * (writes is not None)):
        for kind, name in ((Bucket, "put"), (Bucket, "delete"), (Database, "write")):
            patch.setattr(kind, name, killable(getattr(kind, name)))
        yield


class Workspace(RuleBasedStateMachine):
    def __init__(self, driver, files, folder):
        super().__init__()
        self.driver, self.files, self.folder = driver, files, folder
        self.serial = count()
        self.must_survive = set()
        self.jobs = []
        self.versions = {}

    def fresh(self):
        return f"{self.driver.workspace} {next(self.serial)}".encode()

    @initialize(edits=EDITS)
    def begin(self, edits):
        for who in ("ann", "bob"):
            self.pull(who)
        self.edit_and_push("ann", edits, None)
        self.pull("bob")
        self.start_run(edits)

    @rule(who=PEOPLE, edits=EDITS)
    def edit(self, who, edits):
        folder = self.folder / who
        before = set(read(folder).values())
        for path, write in edits:
            for place in (folder / "d", folder / "d/x", folder / path):
                if place.is_file() and (folder / path).is_relative_to(place):
                    place.unlink()
            shutil.rmtree(folder / path, ignore_errors=True)
            make(folder, {path: self.fresh()} if write else {})
        after = set(read(folder).values())
        self.must_survive = self.must_survive - (before - after) | (after - before)

    @rule(who=PEOPLE, edits=EDITS, crash=CRASH)
    def edit_and_push(self, who, edits, crash):
        self.edit(who, edits)
        with killed_after(crash):
            self.files.push(self.folder / who, workspace=self.driver.workspace, delete=True)
        self.check()

    @rule(who=PEOPLE)
    def pull(self, who):
        self.files.pull(self.folder / who, workspace=self.driver.workspace)
        self.check()

    @rule(edits=EDITS)
    def start_run(self, edits):
        job = self.driver.start()
        given = set(job.guest.files().values())
        for path, write in edits:
            job.guest.write(path, self.fresh()) if write else job.guest.remove(path)
        self.jobs.append((job, given))

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 3), succeeds=st.sampled_from([True, True, False]), crash=CRASH)
    def end_run(self, which, succeeds, crash):
        job, given = self.jobs.pop(which % len(self.jobs))
        with killed_after(crash):
            job.end(succeeds)
        if not job.is_settled():
            prune.prune(*self.driver.at, timedelta())
            job.end(succeeds)
        if succeeds:
            left = set(job.guest.files().values())
            self.must_survive = self.must_survive - (given - left) | (left - given)
        self.check()

    @rule(crash=CRASH)
    def prune(self, crash):
        with killed_after(crash):
            prune.prune(*self.driver.at, timedelta())
        self.check()

    def check(self):
        head = self.driver.files()
        local = [content for who in ("ann", "bob") for content in read(self.folder / who).values()]
        assert self.must_survive <= {*head.values(), *local}
        for newest in history.log(*self.driver.at, limit=1)["items"]:
            assert self.versions.setdefault(newest["version"], head) == head

    def teardown(self):
        while self.jobs:
            self.end_run(0, True, None)
        for who in ("ann", "bob"):
            self.edit_and_push(who, [], None)
        assert self.must_survive <= set(self.driver.files().values())
        for version in history.log(*self.driver.at)["items"]:
            assert (
                self.driver.files(version=version["version"]) == self.versions[version["version"]]
            )


def test_no_write_is_lost(ctx, tenant, files, tmp_path):
    names = (f"w{n}" for n in count())

    def machine():
        name = next(names)
        return Workspace(WorkspaceDriver(ctx, tenant, name), files, tmp_path / name)

    chosen = settings(
        max_examples=10,
        stateful_step_count=15,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)
    repair_markers(ctx)
    assert verify.verify(*WorkspaceDriver(ctx, tenant).at[:3])["problems"] == []
