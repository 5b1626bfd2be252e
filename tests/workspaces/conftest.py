import pytest

from tests.workspaces.driver import WorkspaceDriver
from tests.workspaces.serving import serving


@pytest.fixture
def driver(ctx, tenant):
    return WorkspaceDriver(ctx, tenant)


@pytest.fixture
def cli(ctx, tenant, tmp_path):
    """The CLI and its `.client`, as the tenant's owner, on an API with no worker."""
    with serving(ctx, tenant, tmp_path) as cli:
        yield cli


@pytest.fixture
def files(cli):
    return cli.client.files
