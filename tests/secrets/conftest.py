import asyncio

import pytest

from tests.secrets.harness import Harness
from tests.support.served import owner, url

__all__ = ["owner", "url"]


@pytest.fixture
def harness(ctx, tenant, operator):
    with asyncio.Runner() as runner:
        yield Harness(ctx, tenant, operator, runner)
