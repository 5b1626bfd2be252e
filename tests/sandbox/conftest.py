import secrets
from contextlib import closing

import pytest

from midwatch.sandbox import image
from midwatch.sandbox.registry import Sandboxes
from midwatch.settings import Settings
from tests.sandbox.jobs import SPEC


@pytest.fixture(scope="session")
def built(dockerd):
    return image.ensure(Settings(**dockerd.settings))


@pytest.fixture
def host_settings(dockerd, built, tmp_path, overrides):
    return Settings(home=tmp_path, **dockerd.settings | overrides)


@pytest.fixture
def open_host(host_settings):
    """Each call stands for a new worker process on the same host."""
    installation = secrets.token_hex(4)
    yield lambda: Sandboxes(host_settings, installation, "host")
    with closing(Sandboxes(host_settings, installation, "host")) as sandboxes:
        for sandbox_id in sandboxes.ids():
            sandboxes.remove(sandbox_id)


@pytest.fixture
def sandboxes(open_host):
    with closing(open_host()) as sandboxes:
        yield sandboxes


@pytest.fixture
def sandbox(sandboxes):
    return sandboxes.create(SPEC)
