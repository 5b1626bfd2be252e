import asyncio

import pytest

from tests.credentials.bench import Bench


@pytest.fixture
def bench(site, tenant, operator):
    with asyncio.Runner() as runner:
        yield Bench(site, tenant, operator, runner)
