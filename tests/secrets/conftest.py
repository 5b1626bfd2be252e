import asyncio

import pytest

from tests.secrets.bench import Bench
from tests.support.served import owner, url

__all__ = ["owner", "url"]


@pytest.fixture
def bench(ctx, tenant, operator):
    with asyncio.Runner() as runner:
        yield Bench(ctx, tenant, operator, runner)
