import pytest

from tests.workspaces.desk import Desk
from tests.workspaces.serving import serving


@pytest.fixture
def desk(site, tenant):
    return Desk(site, tenant)


@pytest.fixture
def cli(site, tenant, tmp_path):
    """The CLI and its `.client`, as the tenant's owner, on an API with no worker."""
    with serving(site, tenant, tmp_path) as cli:
        yield cli


@pytest.fixture
def files(cli):
    return cli.client.files
