import json
from datetime import timedelta

import pytest

from midwatch.records import notifications
from midwatch.service.notifications import channels


@pytest.fixture
def overrides(upstreams):
    return upstreams.settings


@pytest.fixture
def owner(ctx, operator, tenant):
    """The first arguments of a use case."""
    return ctx, operator, tenant.name


@pytest.fixture
def channel(ctx, tenant):
    """Store a channel without the second that `channels.add` takes to check its URL."""

    def store(name, url="jsons://unused.test"):
        sealed = ctx.keyring.of(tenant.id).seal(channels._label(name), url.encode())
        with ctx.db.write(tenant.id) as tx:
            notifications.put_channel(tx, tenant.id, name, "JSON", sealed)

    return store


@pytest.fixture
def later(ctx):
    """Advance the installation's clock."""

    def move(**by):
        moved = ctx.now() + timedelta(**by)
        ctx.now = lambda: moved

    move()
    return move


@pytest.fixture
def received():
    return lambda host: [json.loads(request.body) for request in host.requests]
