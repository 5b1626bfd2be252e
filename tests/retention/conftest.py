import pytest

from tests.support.clock import Clock
from tests.support.simulator import Simulator


@pytest.fixture
def overrides(tmp_path):
    tiers = tmp_path / "tiers.toml"
    tiers.write_text(
        '[power]\n[brief]\nkeep_runs = "30d"\nkeep_versions = "30d"\n[small]\nstorage = "1MiB"\n'
    )
    return {"tiers_file": tiers}


@pytest.fixture
def sim(ctx):
    ctx.now = Clock()
    return Simulator(ctx)
