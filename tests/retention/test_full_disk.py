"""The records and the bucket share a small file system, as they do in an embedded stack."""

import os
import shutil
import subprocess
from contextlib import suppress
from datetime import timedelta

import pytest

from midwatch.model.errors import Unavailable
from midwatch.model.units import MiB
from midwatch.service.admin import setup
from midwatch.service.audit import audit_log
from midwatch.service.context import open_context
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import ballast, prune, verify
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.storage.keyring import new_master_key
from tests.support import services
from tests.support.waiting import eventually
from tests.workspaces.driver import WorkspaceDriver


def as_root(*argv):
    subprocess.run(system.as_root([*map(str, argv)]), check=True)


@pytest.fixture
def disk(tmp_path):
    image, folder = tmp_path / "disk.img", tmp_path / "disk"
    folder.mkdir()
    owner = f"root_owner={os.getuid()}:{os.getgid()}"
    as_root("mkfs.ext4", "-q", "-m", "0", "-E", owner, image, "3G")
    as_root("mount", "-o", "loop", image, folder)
    try:
        yield folder
    finally:
        as_root("umount", folder)
        image.unlink()


@pytest.fixture
def ctx(disk):
    with services.minio(disk) as minio:
        settings = Settings(
            home=disk, temporal_address="127.0.0.1:0", disk_reserve=0, **minio.settings
        )
        new_master_key(settings.master_key_path)
        with open_context(settings) as ctx:
            setup.prepare(ctx)
            yield ctx


def fill(disk):
    """Allocated blocks take no space in the sparse image."""
    with (disk / "filler").open("wb") as file:
        for step in (64 * MiB, MiB, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step)


def test_prune_frees_a_disk_on_which_nothing_can_be_written(ctx, disk, operator):
    driver = WorkspaceDriver(ctx, tenant := accounts.create(ctx, operator, "acme", "power"))
    kept = os.urandom(3 * MiB)
    driver.push({"kept": kept, "partly": os.urandom(3 * MiB)})
    for _ in range(4):
        driver.push({"big": os.urandom(20 * MiB)})
    driver.push({"big": None, "partly": None})
    ballast.allocate(ctx.settings)
    ctx.db.close()  # This removes the write-ahead log, whose space a write could otherwise reuse.
    with ctx.db.read():
        driver.entries()
    fill(disk)
    with pytest.raises(Unavailable, match="full"), ctx.db.write(tenant.id) as tx:
        audit_log.record(ctx, tx, tenant.id, "test", "note", {})

    done = prune.prune(*driver.at, timedelta())
    assert (done["versions"], done["warnings"]) == (5, [])
    assert done["stored_bytes"] < 3.1 * MiB
    eventually(lambda: shutil.disk_usage(disk).free > 80 * MiB)
    assert driver.files() == {"kept": kept}
    assert verify.verify(*driver.at)["problems"] == []
