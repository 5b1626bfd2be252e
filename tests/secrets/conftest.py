import asyncio

import pytest

from tests.secrets.bench import Bench
from tests.support.served import owner, url

__all__ = ["owner", "url"]


@pytest.fixture
def bench(site, tenant, operator):
    with asyncio.Runner() as runner:
        yield Bench(site, tenant, operator, runner)
