"""The API and the console in this process, for tests in which no job runs."""

from contextlib import closing

import pytest

from midwatch.api.app import create_app
from midwatch.model.access import Role
from midwatch.service.tenants import accounts, api_keys
from tests.support.cli import Cli
from tests.support.serving import serving


@pytest.fixture
def url(ctx):
    """The API on loopback, in this process, so that it shares the test's clock."""
    accounts.bootstrap(ctx)
    with serving(create_app(ctx)) as url:
        yield url


@pytest.fixture
def owner(ctx, operator, tenant, url, tmp_path):
    """The CLI, as the owner of `tenant`."""
    key = api_keys.create(ctx, operator, tenant.name, Role.OWNER)["key"]
    with closing(Cli(tmp_path, {"MIDWATCH_URL": url, "MIDWATCH_API_KEY": key}, tenant.name)) as cli:
        yield cli
