"""Backup, restore, recovery and rotation."""

import os
import shutil
import threading
from datetime import timedelta

import pytest
import sqlalchemy as sa

from midwatch.model.errors import Conflict, Damaged, Invalid
from midwatch.model.skill import SkillFile
from midwatch.model.task import TaskSpec
from midwatch.records.schema import metadata
from midwatch.service import logs
from midwatch.service.admin import backup, recovery
from midwatch.service.context import open_context
from midwatch.service.tasks import revisions
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import history, prune, verify
from midwatch.storage.blobs import Blobs
from midwatch.storage.bucket import Bucket
from midwatch.storage.keyring import Keyring
from tests.console.client import add_run
from tests.support import eventually
from tests.support.cli import Cli
from tests.workspaces.driver import WorkspaceDriver


def server_cli(settings, home, bucket):
    env = {
        "MIDWATCH_HOME": str(home),
        "MIDWATCH_S3_URL": settings.s3_url,
        "MIDWATCH_S3_BUCKET": bucket,
        "MIDWATCH_S3_ACCESS_KEY": settings.s3_access_key,
        "MIDWATCH_S3_SECRET_KEY": settings.s3_secret_key.get_secret_value(),
    }
    return Cli(home.parent, env)


def rows(ctx):
    with ctx.db.read() as tx:
        return {t.name: sorted(map(repr, tx.execute(sa.select(t)))) for t in metadata.sorted_tables}


@pytest.fixture
def filled(driver):
    driver.push({"a": b"one", "dropped": os.urandom(3000)})
    job = driver.start()
    job.guest.write("a", b"two")
    job.guest.remove("dropped")
    job.end()
    Blobs(driver.ctx.bucket, driver.ctx.keyring, driver.tenant.id).put("log", b"output")
    return driver


def test_a_backup_restores_into_a_new_home(filled, ctx, settings, tmp_path):
    server_cli(settings, settings.home, settings.s3_bucket)("backup", tmp_path / "copy")
    secret = settings.master_key_path.read_bytes().strip()
    assert not any(secret in p.read_bytes() for p in (tmp_path / "copy").rglob("*") if p.is_file())

    new = settings.model_copy(
        update={"home": tmp_path / "new", "s3_bucket": f"{settings.s3_bucket}-2"}
    )
    cli = server_cli(new, new.home, new.s3_bucket)
    (tmp_path / "wrong").write_text("00" * 32)
    refused = cli("restore", "copy", "--master-key", "wrong", code=1)
    assert "is not the one that sealed" in refused.stderr
    cli("restore", "copy", "--master-key", settings.master_key_path)
    with open_context(new) as restored:
        driver = WorkspaceDriver(restored, filled.tenant)
        assert rows(restored) == rows(ctx)
        assert driver.files(version=1) == filled.files(version=1)
        assert Blobs(restored.bucket, restored.keyring, driver.tenant.id).get("log") == b"output"
        assert verify.verify(*driver.at)["ok"]
        with pytest.raises(Conflict, match="holds data already"):
            backup.restore(restored, tmp_path / "copy")


def test_a_backup_follows_a_prune_and_moves_to_postgres_and_back(filled, ctx, postgres, tmp_path):
    folder = tmp_path / "copy"
    first = backup.back_up(ctx, folder)
    prune.prune(*filled.at, timedelta())
    second = backup.back_up(ctx, folder)
    objects = [path for path in (folder / "objects").rglob("*") if path.is_file()]
    assert first["bytes"] > second["bytes"] == sum(path.stat().st_size for path in objects)

    values = {"s3_bucket": f"{ctx.settings.s3_bucket}-2", "database_url": postgres.new_database()}
    with open_context(type(ctx.settings)(**dict(ctx.settings) | values)) as restored:
        backup.restore(restored, folder)
        assert rows(restored) == rows(ctx)
        driver = WorkspaceDriver(restored, filled.tenant)
        driver.push({"b": b"three"})
        assert driver.files() == {"a": b"two", "b": b"three"}
        assert backup.back_up(restored, folder)["objects"] == second["objects"] + 1


def test_a_wrong_or_incomplete_backup_folder_is_refused(filled, ctx, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"mine")
    with pytest.raises(Conflict, match="not empty"):
        backup.back_up(ctx, tmp_path)
    with pytest.raises(Invalid, match="not a complete backup"):
        backup.restore(ctx, tmp_path)
    backup.back_up(ctx, tmp_path / "copy")
    next((tmp_path / "copy").glob("objects/tenants/*/packs/*")).write_bytes(b"short")
    values = {
        "s3_bucket": f"{ctx.settings.s3_bucket}-2",
        "database_url": f"sqlite:///{tmp_path}/db",
    }
    with (
        open_context(type(ctx.settings)(**dict(ctx.settings) | values)) as new,
        pytest.raises(Damaged, match="cut off"),
    ):
        backup.restore(new, tmp_path / "copy")


def test_the_bucket_and_the_master_key_are_enough(filled, settings, tmp_path):
    new = settings.model_copy(update={"home": tmp_path / "new"})
    cli = server_cli(new, new.home, new.s3_bucket)
    found = cli("recover", "--master-key", settings.master_key_path, json=True)
    assert found == {"tenants": ["acme"], "versions": 2, "problems": []}
    with open_context(new) as recovered:
        driver = WorkspaceDriver(recovered, filled.tenant)
        assert history.log(*driver.at) == history.log(*filled.at)
        assert (driver.files(), driver.files(version=1)) == (
            filled.files(),
            filled.files(version=1),
        )
        assert recovery.recover(recovered, "power")["versions"] == 0
        assert driver.push({"a": b"three"})["version"] == 3


def test_rotation_rewrites_only_keys_and_retires_the_old_one(
    filled, ctx, settings, operator, tmp_path
):
    def data():
        return {found.name: ctx.bucket.get(found.name) for found in ctx.bucket.list("tenants/")}

    before, old = data(), shutil.copy(settings.master_key_path, tmp_path / "old")
    assert server_cli(settings, settings.home, settings.s3_bucket)("rotate-key", json=True) == {
        "keys": 2
    }
    later = accounts.create(ctx, operator, "later", "power")  # By a process that ran all along.
    with open_context(settings) as restarted:
        assert WorkspaceDriver(restarted, filled.tenant).files() == {"a": b"two"}
        assert restarted.keyring.of(later.id)
    assert data() == before
    with pytest.raises(Damaged):
        Keyring(ctx.bucket, old).of(filled.tenant.id)


def test_a_rotation_that_is_interrupted_loses_no_key(filled, ctx, settings, monkeypatch):
    real, writes = Bucket.put, iter([True])

    def put_once(*given):
        next(writes)
        real(*given)

    monkeypatch.setattr(Bucket, "put", put_once)
    with pytest.raises(StopIteration):
        ctx.keyring.rotate()
    monkeypatch.undo()
    assert Keyring(ctx.bucket, settings.master_key_path).tenants() == {filled.tenant.id: "acme"}
    assert Keyring(ctx.bucket, settings.master_key_path).installation()
    ctx.keyring.rotate()
    assert len(settings.master_key_path.read_text().split()) == 1


@pytest.mark.parametrize("owner", ["tenant", "installation"])
def test_a_backup_keeps_the_last_copy_of_a_key(filled, ctx, tmp_path, owner):
    name = f"keys/{filled.tenant.id if owner == 'tenant' else owner}"
    backup.back_up(ctx, tmp_path / "copy")
    key = ctx.bucket.get(name)
    ctx.bucket.delete([name])
    with pytest.raises(Conflict, match=f"{name} is not in the bucket"):
        backup.back_up(ctx, tmp_path / "copy")
    assert (tmp_path / "copy/objects" / name).read_bytes() == key


def test_a_backup_keeps_the_last_copy_of_a_log_and_a_skill(
    ctx, settings, operator, tenant, tmp_path
):
    definition = revisions.TaskDraft(
        TaskSpec(command="true"), [SkillFile("run.sh", b"true", False)]
    )
    revisions.apply(ctx, operator, tenant.name, {"nightly": definition})
    log = logs.LogWriter(ctx, add_run(ctx, tenant, "nightly").current)
    log.write(logs.STDOUT, b"output", 6)
    log.flush()
    whole = backup.back_up(ctx, tmp_path / "copy")
    assert whole["warnings"] == []
    blobs = {o.name: ctx.bucket.get(o.name) for o in ctx.bucket.list(f"tenants/{tenant.id}/blobs/")}
    ctx.bucket.delete([min(blobs)])
    ctx.bucket.put(max(blobs), b"cut off")

    cli = server_cli(settings, settings.home, settings.s3_bucket)
    for _ in range(2):
        assert "damaged in the bucket (2, such as" in cli("backup", tmp_path / "copy").stderr
    assert {name: (tmp_path / "copy/objects" / name).read_bytes() for name in blobs} == blobs
    [warning] = backup.back_up(ctx, tmp_path / "new")["warnings"]
    assert "this backup lacks them too" in warning


def test_a_backup_takes_no_pack_that_is_cut_off(filled, ctx, tmp_path):
    ctx.bucket.put(next(ctx.bucket.list(f"tenants/{filled.tenant.id}/packs/")).name, b"short")
    with pytest.raises(Damaged, match="has 5 bytes"):
        backup.back_up(ctx, tmp_path / "copy")


def test_a_restore_into_the_old_bucket_keeps_its_later_versions(filled, ctx, settings, tmp_path):
    backup.back_up(ctx, tmp_path / "copy")
    filled.push({"b": b"3"})
    filled.push({"b": b"4"})
    values = {"database_url": f"sqlite:///{tmp_path}/db"}
    with open_context(type(settings)(**dict(settings) | values)) as restored:
        backup.restore(restored, tmp_path / "copy")
        driver = WorkspaceDriver(restored, filled.tenant)
        assert driver.push({"c": b"5"})["version"] == 5
        assert recovery.recover(restored, "power")["versions"] == 0
        assert driver.files() == {"a": b"two", "b": b"4", "c": b"5"}


def test_a_rotation_does_not_bring_a_destroyed_key_back(ctx, tenant, monkeypatch):
    real, name = Bucket.put, f"keys/{tenant.id}"
    removal = threading.Thread(target=ctx.keyring.destroy, args=[tenant.id])

    def put_after_removal(bucket, target, data):
        if target == name:
            removal.start()
            eventually(lambda: not list(bucket.list(name)))
        real(bucket, target, data)

    monkeypatch.setattr(Bucket, "put", put_after_removal)
    ctx.keyring.rotate()
    removal.join()
    assert ctx.keyring.tenants() == {}
