"""The store's contract, on each S3 server and each database."""

import os
from dataclasses import replace
from datetime import timedelta

import pytest

from midwatch.model.errors import Damaged, NotFound, OverLimit, Unavailable
from midwatch.model.units import MiB
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import protected, prune, verify
from midwatch.service.workspaces.commit import repair_markers
from midwatch.storage.blobs import Blobs
from midwatch.storage.bucket import Bucket
from midwatch.storage.keyring import Keyring, new_master_key
from tests.workspaces import seaweedfs as second_s3
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    with second_s3.seaweedfs(tmp_path_factory.mktemp("weed")) as service:
        yield service


@pytest.fixture(params=["minio-sqlite", "seaweedfs-postgres"])
def overrides(request):
    if request.param == "minio-sqlite":
        return {}
    database = request.getfixturevalue("postgres").new_database()
    return request.getfixturevalue("seaweedfs").settings | {"database_url": database}


def packs_of(driver):
    return [found.name for found in driver.ctx.bucket.list(f"tenants/{driver.tenant.id}/packs/")]


def test_the_bucket_does_what_the_store_relies_on(ctx):
    bucket = ctx.bucket
    bucket.put_new("d/b", b"first")
    bucket.put_new("d/b", b"second")
    bucket.put("d/a", b"0123456789")
    assert (bucket.get("d/b"), bucket.get_range("d/a", 2, 3)) == (b"first", b"234")
    assert [(found.name, found.size) for found in bucket.list("d/")] == [("d/a", 10), ("d/b", 5)]
    for offset in (8, 10):
        with pytest.raises(Damaged, match="cut off"):
            bucket.get_range("d/a", offset, 5)
    bucket.delete(["d/a", "d/a"])
    with pytest.raises(NotFound):
        bucket.get("d/a")
    wrong = Bucket(ctx.settings.model_copy(update={"s3_access_key": "somebody"}))
    with pytest.raises(Unavailable, match="InvalidAccessKeyId"):
        wrong.get("d/b")
    wrong.close()


def test_the_bucket_shows_no_name_and_no_content(ctx, tenant):
    WorkspaceDriver(ctx, tenant, "payroll").push({"salaries/june.csv": b"confidential"})
    blobs = Blobs(ctx.bucket, ctx.keyring, tenant.id)
    blobs.put("logs/nightly", b"confidential")
    assert blobs.get("logs/nightly") == b"confidential"
    everything = b"".join(o.name.encode() + ctx.bucket.get(o.name) for o in ctx.bucket.list())
    for word in (b"payroll", b"salaries", b"june", b"confidential", b"nightly", b"acme"):
        assert word not in everything


def test_only_new_chunks_are_stored(driver):
    content = os.urandom(20 * MiB)
    assert 20 * MiB < driver.push({"big": content, "same": content})["stored_bytes"] < 21 * MiB
    edited = content[: 7 * MiB] + b"!" + content[7 * MiB + 1 :] + b"appended"
    assert driver.push({"big": edited})["stored_bytes"] < 2 * MiB
    assert driver.files() == {"big": edited, "same": content}


def test_damage_is_named_and_never_read_as_content(driver):
    bucket = driver.ctx.bucket
    driver.push({"a": os.urandom(1000)})
    [first] = packs_of(driver)
    driver.push({"a": os.urandom(1000)})
    [second] = set(packs_of(driver)) - {first}
    intact = bucket.get(first)
    assert verify.verify(*driver.at)["ok"]
    for damaged, cause in [
        (intact[:500] + bytes([intact[500] ^ 1]) + intact[501:], "fails its integrity check"),
        (intact[:500], "is cut off"),
        (bucket.get(second), "swapped with another"),
        (intact[:2] + b"\x02" + intact[3:], "has format 2"),
        (None, "is missing"),
    ]:
        bucket.put(first, damaged) if damaged else bucket.delete([first])
        with pytest.raises(Damaged, match=cause):
            driver.files(version=1)
        problems = verify.verify(*driver.at)["problems"]
        assert first in problems[0]
        assert "in version 1 of default" in problems[1]
        assert not any("version 2" in problem for problem in problems)


def test_an_object_opens_only_for_its_tenant_and_master_key(ctx, tenant, operator, tmp_path):
    other = accounts.create(ctx, operator, "other", "power")
    new_master_key(tmp_path / "wrong")
    wrong_keyring = Keyring(ctx.bucket, tmp_path / "wrong")
    for attempt in (
        lambda: wrong_keyring.of(tenant.id),
        wrong_keyring.rotate,
        lambda: wrong_keyring.create("x", "x"),
    ):
        with pytest.raises(Damaged, match="is not the one that sealed"):
            attempt()
    ctx.bucket.put(f"keys/{other.id}", ctx.bucket.get(f"keys/{tenant.id}"))
    with pytest.raises(Damaged, match="swapped"):
        Keyring(ctx.bucket, ctx.settings.master_key_path).of(other.id)


def test_the_storage_limit_refuses_a_whole_write_but_allows_deletion(ctx, operator, tmp_path):
    (tmp_path / "tiers.toml").write_text('[tiny]\nstorage = "3MiB"\n')
    ctx = replace(
        ctx, settings=ctx.settings.model_copy(update={"tiers_file": tmp_path / "tiers.toml"})
    )
    driver = WorkspaceDriver(ctx, accounts.create(ctx, operator, "small", "tiny"))
    kept = {"kept": os.urandom(2 * MiB)}
    driver.push(kept)
    before, job = packs_of(driver), driver.start()
    job.guest.write("more", os.urandom(2 * MiB))
    for too_much in (lambda: driver.push({"more": os.urandom(30 * MiB)}), job.sync_out):
        with pytest.raises(OverLimit, match=r"limit of 3MiB, of which 2\.0 MiB is used"):
            too_much()
    job.settle(keep=False)
    assert (driver.files(), packs_of(driver)) == (kept, before)

    (tmp_path / "tiers.toml").write_text('[tiny]\nstorage = "1MiB"  # Lowered.\n')
    driver.push({"kept": None})
    assert prune.prune(*driver.at, timedelta())["stored_bytes"] == 0
    assert driver.push({"more": os.urandom(1000)})["version"] == 3


def test_a_marker_that_an_outage_left_out_is_written_later(driver, monkeypatch):
    real = Bucket.put

    def put(bucket, name, data):
        if "/versions/" in name:
            raise Unavailable("down")
        real(bucket, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "put", put)
        assert driver.push({"a": b"1"})["version"] == 1
    markers = f"tenants/{driver.tenant.id}/versions/"
    assert not list(driver.ctx.bucket.list(markers))
    repair_markers(driver.ctx)
    assert len(list(driver.ctx.bucket.list(markers))) == 1


def test_erasing_a_tenant_destroys_its_key_and_nothing_of_anothers(driver, ctx, operator):
    other = WorkspaceDriver(ctx, accounts.create(ctx, operator, "other", "power"))
    for each in (driver, other):
        each.push({"a": b"1"})
    for _ in range(2):
        protected.erase(ctx, driver.tenant.id)
    assert not [found for found in ctx.bucket.list() if driver.tenant.id in found.name]
    with pytest.raises(NotFound):
        ctx.keyring.of(driver.tenant.id)
    assert other.files() == {"a": b"1"}
