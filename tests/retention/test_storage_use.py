import os
import shutil
import tarfile
from datetime import timedelta

import pytest

from midwatch.model.access import Right
from midwatch.model.errors import OverLimit, Unavailable
from midwatch.model.units import KiB, MiB
from midwatch.service import access, logs
from midwatch.service.admin import backup
from midwatch.service.billing import storage_meter, usage
from midwatch.service.context import open_context
from midwatch.service.runs import requests
from midwatch.service.tasks import review
from midwatch.service.tenants import accounts
from midwatch.service.workspaces import prune, skills
from tests.compatibility.conftest import RELEASES
from tests.retention.stored import apply_skill, new_skill, objects, run_printing
from tests.support.postgres import on_both_databases
from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.serving import serving


@pytest.fixture
def acme(ctx, operator, sim):
    return accounts.create(ctx, operator, "acme", "small")


@on_both_databases
def test_logs_count_and_stay_until_their_owner_prunes_them(
    ctx, operator, sim, acme, tmp_path, monkeypatch
):
    told = []
    sim.task(acme)
    run = run_printing(sim, acme, os.urandom(2 * MiB))
    sim.pass_time(1)
    with monkeypatch.context() as patch:
        patch.setattr(
            "midwatch.service.notifications.outbox.enqueue", lambda *_, **text: told.append(text)
        )
        storage_meter.read_storage(ctx)
    assert [text["title"] for text in told] == ["acme has used 100% of its storage"]
    assert usage.rows(ctx, operator, "acme")[0]["peak_storage_bytes"] == 2 * MiB
    with pytest.raises(OverLimit, match="--logs"):
        WorkspaceDriver(ctx, acme).push({"a": b"1"})

    with serving(ctx, acme, tmp_path) as cli:
        assert "2.0 MiB is logs" in cli("files", "prune", "--keep", "0s").stdout
        assert logs.read(ctx, operator, "acme", run, 0)["size"] == 2 * MiB
        assert cli.client.files.prune("1h", logs=True)["logs"] == 0
        said = cli("files", "prune", "--keep", "0s", "--logs").stdout
        assert "1 log, freed 2.0 MiB; 0 B is used" in said
        assert cli.client.runs.get(run)["warnings"] == ["Its log was pruned."]
    assert objects(ctx, acme, "blobs") == []


@on_both_databases
def test_skills_count_and_a_prune_frees_the_replaced_ones(ctx, operator, sim, acme):
    approved, replaced, pending, refused = (new_skill(300 * KiB) for _ in range(4))
    apply_skill(ctx, acme, approved, approve=True)
    apply_skill(ctx, acme, replaced)
    apply_skill(ctx, acme, pending)
    with pytest.raises(OverLimit, match="storage limit of 1MiB"):
        apply_skill(ctx, acme, refused)
    apply_skill(ctx, acme, pending)
    stored = sum(found.size for found in objects(ctx, acme, "blobs"))
    assert storage_meter.allowance(ctx, operator, "acme")["storage_bytes"] == stored < MiB

    sim.pass_time(1)
    done = prune.prune(ctx, operator, "acme", None, timedelta())
    assert (done["skills"], done["freed_bytes"] // KiB) == (1, 300)
    assert done["stored_bytes"] == sum(found.size for found in objects(ctx, acme, "blobs"))
    apply_skill(ctx, acme, replaced)
    review.review(ctx, operator, "acme", "report")


def test_an_apply_whose_skill_a_prune_took_changes_nothing(ctx, operator, sim, acme, monkeypatch):
    def store_then_prune(*arguments):
        monkeypatch.undo()
        digest = skills.store(*arguments)
        sim.pass_time(1)
        prune.prune(ctx, operator, "acme", None, timedelta())
        return digest

    monkeypatch.setattr(skills, "store", store_then_prune)
    with pytest.raises(Unavailable, match="try again"):
        apply_skill(ctx, acme, files := new_skill(10))
    apply_skill(ctx, acme, files)
    review.review(ctx, operator, "acme", "report")


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_logs_and_skills_that_a_release_stored_count(release, settings, operator, tmp_path):
    with tarfile.open(release / "sample.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(tmp_path / "home/master.key", settings.master_key_path)
    with open_context(settings) as ctx:
        backup.restore(ctx, tmp_path / "backup")
        tenant = access.tenant(ctx, operator, "default", Right.READ)
        in_packs = sum(found.size for found in objects(ctx, tenant, "packs"))
        listed = requests.listing(ctx, operator, "default", limit=100)["items"]
        printed = sum(logs.read(ctx, operator, "default", run["id"], 0)["size"] for run in listed)
        with ctx.db.read() as tx:
            [skill] = skills.objects(ctx, tx, tenant.id)
        skills.measure(ctx)
        stored = storage_meter.allowance(ctx, operator, "default")["storage_bytes"]
        assert printed > 0
        assert stored == in_packs + printed + len(ctx.bucket.get(skill))
