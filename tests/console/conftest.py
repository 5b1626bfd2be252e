from contextlib import ExitStack

import pytest

from midwatch.model.access import Role
from midwatch.service.tenants import api_keys
from tests.console.visitor import Visitor
from tests.support.browser import browser
from tests.support.served import owner, url

__all__ = ["browser", "owner", "url"]


@pytest.fixture
def visitor(ctx, operator, tenant, url):
    """`visitor("developer")` is signed in with a new key of that role; `visitor(None)` is not."""
    with ExitStack() as visitors:

        def arrive(role="owner", tenant_name=tenant.name):
            new = visitors.enter_context(Visitor(url))
            if role:
                home = None if Role(role).spans_tenants else tenant_name
                new.key = api_keys.create(ctx, operator, home, Role(role))
                assert new.submit("/sign-in", key=new.key["key"]).status_code == 303
            return new

        yield arrive
