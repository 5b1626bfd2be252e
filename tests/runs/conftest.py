import pytest

from tests.support.clock import Clock
from tests.support.simulator import Simulator


@pytest.fixture
def sim(request, temporal, ctx):
    """With the task `report`. The clock is set before the tenant opens its first month."""
    ctx.now = Clock()
    sim = Simulator(ctx)
    sim.task(request.getfixturevalue("tenant"), params={"A": "", "B": ""})
    return sim
