from contextlib import closing, contextmanager

from midwatch.api.app import create_app
from midwatch.model.access import Role
from midwatch.service.tenants import api_keys
from tests.support import serving as api
from tests.support.cli import Cli


@contextmanager
def serving(ctx, tenant, folder):
    key = api_keys.create(ctx, api_keys.INSTALLATION, tenant.name, Role.OWNER)["key"]
    with (
        api.serving(create_app(ctx)) as url,
        closing(Cli(folder, {"MIDWATCH_URL": url, "MIDWATCH_API_KEY": key})) as cli,
    ):
        yield cli
