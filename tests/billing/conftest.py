import pytest

from midwatch import Client
from midwatch.model.access import Role
from midwatch.service.tenants import accounts, api_keys
from tests.support.clock import Clock
from tests.support.served import url

__all__ = ["url"]


@pytest.fixture
def tiers_file(tmp_path):
    path = tmp_path / "tiers.toml"
    path.write_text("[small]\nruns_per_month = 5\n[large]\nruns_per_month = 500\n[power]\n")
    return path


@pytest.fixture
def overrides(tiers_file):
    return {"tiers_file": tiers_file, "rate_limit": 100_000}


@pytest.fixture
def clock(ctx):
    ctx.now = Clock()
    return ctx.now


@pytest.fixture
def acme(ctx, operator, clock):
    return accounts.create(ctx, operator, "acme", "small", "cus_acme")


@pytest.fixture
def operator_key(ctx, operator, url):
    return api_keys.create(ctx, operator, None, Role.OPERATOR)["key"]


@pytest.fixture
def client(url, operator_key):
    with Client(url, operator_key) as client:
        yield client
