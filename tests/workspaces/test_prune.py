import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest

from midwatch.model.errors import NotFound, Unavailable
from midwatch.model.files.transfer import Item
from midwatch.model.units import MiB
from midwatch.service.workspaces import edits, history, prune, reads, store, verify
from midwatch.service.workspaces.store import Store
from tests.workspaces.desk import Desk
from tests.workspaces.guests import file_entry

NOTHING = timedelta()


def in_bucket(desk, kind):
    return list(desk.ctx.bucket.list(f"tenants/{desk.tenant.id}/{kind}/"))


def test_prune_frees_what_only_old_versions_need(desk, ctx, tenant):
    kept, elsewhere = os.urandom(MiB), Desk(ctx, tenant, "elsewhere")
    elsewhere.push({"x": b"1"})
    elsewhere.push({"x": b"2"})
    desk.push({"kept": kept, "dropped": os.urandom(3 * MiB)})
    desk.push({"dropped": None})
    assert prune.prune(*desk.at, timedelta(hours=1))["versions"] == 0
    done = prune.prune(*desk.at, NOTHING)
    assert done["versions"] == 1
    assert done["freed_bytes"] > 3 * MiB
    assert done["stored_bytes"] == sum(pack.size for pack in in_bucket(desk, "packs")) < 1.1 * MiB
    assert len(in_bucket(desk, "versions")) == 3
    assert (desk.files(), elsewhere.files(version=1)) == ({"kept": kept}, {"x": b"1"})
    assert [v["version"] for v in history.log(*desk.at, "kept")["items"]] == [2]
    with pytest.raises(NotFound, match="was pruned"):
        desk.files(version=1)


def test_prune_spares_what_a_live_run_needs(desk):
    desk.push({"a": b"old", "b": b"old b"})
    job = desk.start()
    desk.push({"a": None, "b": b"new"})
    job.guest.write("c", b"job")
    job.sync_out()
    prune.prune(*desk.at, NOTHING)
    assert desk.files(run=job.run.id) == {"a": b"old", "b": b"old b", "c": b"job"}
    job.settle()
    prune.prune(*desk.at, NOTHING)
    assert desk.files() == {"b": b"new", "c": b"job"}
    with pytest.raises(NotFound, match="pruned"):
        desk.files(run=job.run.id)


def test_a_write_that_reused_what_a_prune_then_took_commits_nothing(desk):
    content = os.urandom(9 * MiB)
    desk.push({"old": content})
    desk.push({"old": None})

    def overtaken():
        yield Item(file_entry(b"new", content)), [content]
        prune.prune(*desk.at, NOTHING)

    with pytest.raises(Unavailable, match="try again"):
        edits.push(*desk.at, overtaken())
    assert desk.files() == {}
    desk.push({"new": content})
    assert desk.files() == {"new": content}


def test_a_prune_spares_what_was_reused_after_it_had_marked(desk, monkeypatch):
    content, real = os.urandom(5000), prune._Sweep.doom
    desk.push({"old": content})
    desk.push({"old": None})

    def doom(sweep, wasteful):
        mark = sweep._mark

        def mark_then_push():
            mark()
            desk.push({"again": content})

        sweep._mark = mark_then_push
        real(sweep, wasteful)

    monkeypatch.setattr(prune._Sweep, "doom", doom)
    prune.prune(*desk.at, NOTHING)
    assert desk.files() == {"again": content}


def test_a_reader_follows_chunks_that_a_prune_moves(desk, monkeypatch):
    content, real = os.urandom(5000), store._locate
    desk.push({"kept": content, "dropped": os.urandom(5000)})
    desk.push({"dropped": None})
    _, reading = reads.read(*desk.at, "kept")

    def locate_then_prune(ctx, chunks):
        monkeypatch.undo()
        places = real(ctx, chunks)
        assert prune.prune(*desk.at, NOTHING)["freed_bytes"] > 0
        return places

    monkeypatch.setattr(store, "_locate", locate_then_prune)
    assert b"".join(reading) == content


def test_a_pack_that_a_prune_takes_during_a_check_is_no_problem(desk, monkeypatch):
    desk.push({"kept": os.urandom(5000), "dropped": os.urandom(5000)})
    desk.push({"dropped": None})
    real = verify._Check._pack

    def prune_then_check(*arguments):
        monkeypatch.undo()
        assert prune.prune(*desk.at, NOTHING)["freed_bytes"] > 0
        return real(*arguments)

    monkeypatch.setattr(verify._Check, "_pack", prune_then_check)
    assert verify.verify(*desk.at)["problems"] == []


def test_a_prune_that_another_overtakes_starts_again(desk, monkeypatch):
    desk.push({"a": b"1"})
    real = store._locate

    def overtaken(ctx, chunks):
        monkeypatch.undo()
        desk.push({"a": b"2"})
        prune.prune(*desk.at, NOTHING)
        return real(ctx, chunks)

    monkeypatch.setattr(store, "_locate", overtaken)
    prune.prune(*desk.at, NOTHING)
    assert desk.files() == {"a": b"2"}


def test_an_unrecorded_pack_goes_only_once_its_writer_must_be_dead(desk, monkeypatch):
    Store(desk.ctx, desk.tenant.id).packs.write({b"id": b"data"})
    prune.prune(*desk.at, NOTHING)
    assert len(in_bucket(desk, "packs")) == 1
    later = desk.ctx.now() + timedelta(hours=25)
    monkeypatch.setattr(desk.ctx, "now", lambda: later)
    prune.prune(*desk.at, NOTHING)
    assert in_bucket(desk, "packs") == []


def test_runs_and_prunes_at_once_lose_nothing(desk):
    def work(name):
        for n in range(4):
            job = desk.start()
            job.guest.write(f"{name}/{n}", f"{name}{n}".encode())
            while not job.is_settled():
                with suppress(Unavailable):  # Temporal would try the step again.
                    job.end()

    with ThreadPoolExecutor(6) as threads:
        writers = [threads.submit(work, name) for name in "abcd"]

        def keep_pruning():
            while not all(writer.done() for writer in writers):
                prune.prune(*desk.at, NOTHING)

        for future in [threads.submit(keep_pruning), threads.submit(keep_pruning), *writers]:
            future.result()
    assert desk.files() == {f"{c}/{n}": f"{c}{n}".encode() for c in "abcd" for n in range(4)}
    assert verify.verify(*desk.at)["problems"] == []


def test_the_version_that_was_the_head_at_the_cutoff_stays(desk, monkeypatch):
    desk.push({"a": b"1"})
    desk.push({"a": b"2"})
    later = desk.ctx.now() + timedelta(days=60)
    with monkeypatch.context() as patch:
        patch.setattr("midwatch.service.workspaces.store.LONGEST_WRITE", timedelta(days=61))
        patch.setattr(desk.ctx, "now", lambda: later)
        desk.push({"a": b"last night"})
        assert prune.prune(*desk.at, timedelta(days=30))["versions"] == 1
    assert desk.files(version=2) == {"a": b"2"}
