import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from midwatch.model.errors import NotFound, Unavailable
from midwatch.model.files.transfer import Item
from midwatch.model.units import MiB
from midwatch.records import versions
from midwatch.service.workspaces import edits, history, prune, reads, store, sweep, verify
from midwatch.service.workspaces.store import Store
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.guests import file_entry

NOTHING = timedelta()


def in_bucket(driver, kind):
    return list(driver.ctx.bucket.list(f"tenants/{driver.tenant.id}/{kind}/"))


def test_prune_frees_what_only_old_versions_need(driver, ctx, tenant):
    kept, elsewhere = os.urandom(MiB), WorkspaceDriver(ctx, tenant, "elsewhere")
    elsewhere.push({"x": b"1"})
    elsewhere.push({"x": b"2"})
    driver.push({"kept": kept, "dropped": os.urandom(3 * MiB)})
    driver.push({"dropped": None})
    assert prune.prune(*driver.at, timedelta(hours=1))["versions"] == 0
    done = prune.prune(*driver.at, NOTHING)
    assert done["versions"] == 1
    assert done["freed_bytes"] > 3 * MiB
    assert done["stored_bytes"] == sum(pack.size for pack in in_bucket(driver, "packs")) < 1.1 * MiB
    assert len(in_bucket(driver, "versions")) == 3
    assert (driver.files(), elsewhere.files(version=1)) == ({"kept": kept}, {"x": b"1"})
    assert [v["version"] for v in history.log(*driver.at, "kept")["items"]] == [2]
    with pytest.raises(NotFound, match="was pruned"):
        driver.files(version=1)


def test_prune_keeps_what_a_live_run_needs(driver):
    driver.push({"a": b"old", "b": b"old b"})
    job = driver.start()
    driver.push({"a": None, "b": b"new"})
    job.guest.write("c", b"job")
    job.sync_out()
    prune.prune(*driver.at, NOTHING)
    assert driver.files(run=job.run.id) == {"a": b"old", "b": b"old b", "c": b"job"}
    job.settle()
    prune.prune(*driver.at, NOTHING)
    assert driver.files() == {"b": b"new", "c": b"job"}
    with pytest.raises(NotFound, match="pruned"):
        driver.files(run=job.run.id)


def test_a_write_that_reused_what_a_prune_then_deleted_commits_nothing(driver):
    content = os.urandom(9 * MiB)
    driver.push({"old": content})
    driver.push({"old": None})

    def overtaken():
        yield Item(file_entry(b"new", content)), [content]
        prune.prune(*driver.at, NOTHING)

    with pytest.raises(Unavailable, match="try again"):
        edits.push(*driver.at, overtaken())
    assert driver.files() == {}
    driver.push({"new": content})
    assert driver.files() == {"new": content}


def test_a_prune_keeps_what_was_reused_after_its_scan(driver, monkeypatch):
    content, real = os.urandom(5000), sweep._Sweep.mark_for_deletion
    driver.push({"old": content})
    driver.push({"old": None})

    def mark_for_deletion(self, wasteful):
        scan = self._scan_trees

        def scan_then_push():
            scan()
            driver.push({"again": content})

        self._scan_trees = scan_then_push
        real(self, wasteful)

    monkeypatch.setattr(sweep._Sweep, "mark_for_deletion", mark_for_deletion)
    prune.prune(*driver.at, NOTHING)
    assert driver.files() == {"again": content}


def test_a_reader_follows_chunks_that_a_prune_moves(driver, monkeypatch):
    content, real = os.urandom(5000), store._locate
    driver.push({"kept": content, "dropped": os.urandom(5000)})
    driver.push({"dropped": None})
    _, reading = reads.read(*driver.at, "kept")

    def locate_then_prune(ctx, chunks):
        monkeypatch.undo()
        places = real(ctx, chunks)
        assert prune.prune(*driver.at, NOTHING)["freed_bytes"] > 0
        return places

    monkeypatch.setattr(store, "_locate", locate_then_prune)
    assert b"".join(reading) == content


def test_a_pack_that_a_prune_deletes_during_a_check_is_no_problem(driver, monkeypatch):
    driver.push({"kept": os.urandom(5000), "dropped": os.urandom(5000)})
    driver.push({"dropped": None})
    real = verify._Check._pack

    def prune_then_check(*arguments):
        monkeypatch.undo()
        assert prune.prune(*driver.at, NOTHING)["freed_bytes"] > 0
        return real(*arguments)

    monkeypatch.setattr(verify._Check, "_pack", prune_then_check)
    assert verify.verify(*driver.at)["problems"] == []


def test_a_prune_that_another_overtakes_starts_again(driver, monkeypatch):
    driver.push({"a": b"1"})
    real = store._locate

    def overtaken(ctx, chunks):
        monkeypatch.undo()
        driver.push({"a": b"2"})
        prune.prune(*driver.at, NOTHING)
        return real(ctx, chunks)

    monkeypatch.setattr(store, "_locate", overtaken)
    prune.prune(*driver.at, NOTHING)
    assert driver.files() == {"a": b"2"}


def test_an_unrecorded_pack_is_deleted_only_once_its_writer_must_be_dead(driver, monkeypatch):
    Store(driver.ctx, driver.tenant.id).packs.write({b"id": b"data"})
    prune.prune(*driver.at, NOTHING)
    assert len(in_bucket(driver, "packs")) == 1
    later = driver.ctx.now() + timedelta(hours=25)
    monkeypatch.setattr(driver.ctx, "now", lambda: later)
    prune.prune(*driver.at, NOTHING)
    assert in_bucket(driver, "packs") == []


def test_runs_and_prunes_at_once_lose_nothing(driver):
    def work(name):
        for n in range(4):
            job = driver.start()
            job.guest.write(f"{name}/{n}", f"{name}{n}".encode())
            while not job.is_settled():
                with suppress(Unavailable):  # Temporal would try the step again.
                    job.end()

    with ThreadPoolExecutor(6) as threads:
        writers = [threads.submit(work, name) for name in "abcd"]

        def keep_pruning():
            while not all(writer.done() for writer in writers):
                prune.prune(*driver.at, NOTHING)

        for future in [threads.submit(keep_pruning), threads.submit(keep_pruning), *writers]:
            future.result()
    assert driver.files() == {f"{c}/{n}": f"{c}{n}".encode() for c in "abcd" for n in range(4)}
    assert verify.verify(*driver.at)["problems"] == []


def test_the_version_that_was_the_head_at_the_cutoff_stays(driver, monkeypatch):
    driver.push({"a": b"1"})
    driver.push({"a": b"2"})
    later = driver.ctx.now() + timedelta(days=60)
    with monkeypatch.context() as patch:
        patch.setattr("midwatch.service.workspaces.store.MAX_WRITE_TIME", timedelta(days=61))
        patch.setattr(driver.ctx, "now", lambda: later)
        driver.push({"a": b"last night"})
        assert prune.prune(*driver.at, timedelta(days=30))["versions"] == 1
    assert driver.files(version=2) == {"a": b"2"}


def test_wholly_unused_packs_go_even_if_no_pack_can_be_written(driver, monkeypatch):
    driver.push({"kept": b"kept", "partly": os.urandom(5000)})
    driver.push({"wholly": os.urandom(MiB)})
    driver.push({"partly": None, "wholly": None})

    def full(*_):
        raise Unavailable("The store is full.")

    with monkeypatch.context() as patch:
        patch.setattr(driver.ctx.bucket, "put", full)
        done = prune.prune(*driver.at, NOTHING)
    assert done["freed_bytes"] > MiB > sum(pack.size for pack in in_bucket(driver, "packs"))
    assert "not compacted yet" in done["warnings"][0]
    assert prune.prune(*driver.at, NOTHING)["freed_bytes"] > 5000
    assert driver.files() == {"kept": b"kept"}


def test_a_prune_keeps_what_a_run_reused_after_its_scan(driver, monkeypatch):
    content, real = os.urandom(5000), sweep._Sweep.mark_for_deletion
    driver.push({"old": content})
    driver.push({"old": None})
    job = driver.start()

    def fail_then_mark(self, wasteful):
        monkeypatch.undo()
        job.guest.write("again", content)
        job.end(keep=False)
        real(self, wasteful)

    monkeypatch.setattr(sweep._Sweep, "mark_for_deletion", fail_then_mark)
    with driver.ctx.db.write(driver.tenant.id) as tx:
        assert versions.remove_up_to(tx, driver.tenant.id, "default", 1) == 1
    sweep.sweep(driver.ctx, driver.tenant.id)
    assert driver.files(run=job.run.id) == {"again": content}
