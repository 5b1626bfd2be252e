from contextlib import ExitStack

import pytest

from midwatch.model.access import Role
from midwatch.service.tenants import api_keys
from tests.console.client import ConsoleClient
from tests.pipelines.conftest import flow
from tests.results.conftest import job, ws
from tests.support.browser import browser
from tests.support.served import owner, url

__all__ = ["browser", "flow", "job", "owner", "url", "ws"]


@pytest.fixture
def console(ctx, operator, tenant, url):
    """`console("developer")` is signed in with a new key of that role; `console(None)` is not."""
    with ExitStack() as clients:

        def connect(role="owner", tenant_name=tenant.name, label=None):
            new = clients.enter_context(ConsoleClient(url))
            if role:
                home = None if Role(role).spans_tenants else tenant_name
                new.key = api_keys.create(ctx, operator, home, Role(role), label)
                assert new.submit("/sign-in", key=new.key["key"]).status_code == 303
            return new

        yield connect
