"""Fixtures for every area. A server starts when the first test asks for it, and serves them all."""

import os
import secrets

import pytest

from midwatch.settings import Settings
from tests.support import postgres as postgres_server
from tests.support import services


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test may reach the developer's own installation."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("MIDWATCH_") and name != "MIDWATCH_CONDA_CHANNEL":
                patch.delenv(name)
        patch.setenv("MIDWATCH_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with services.minio(tmp_path_factory.mktemp("minio")) as service:
        yield service


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    with services.temporal(tmp_path_factory.mktemp("temporal")) as service:
        yield service


@pytest.fixture(scope="session")
def dockerd():
    with services.dockerd() as service:
        yield service


@pytest.fixture(scope="session")
def postgres():
    with postgres_server.postgres() as server:
        yield server


@pytest.fixture
def overrides():
    """More arguments for `settings`. A module or a folder overrides this fixture."""
    return {}


@pytest.fixture
def settings(request, tmp_path_factory, minio, overrides):
    """A new home, database and bucket, with `temporal` and `dockerd` if the test uses them."""
    values = {
        "home": tmp_path_factory.mktemp("home"),
        "s3_bucket": f"test-{secrets.token_hex(6)}",
        # Unless the test asked for them, these lead nowhere, and not to the developer's own.
        "temporal_address": "127.0.0.1:0",
        "docker_host": f"unix://{tmp_path_factory.getbasetemp()}/none",
        **minio.settings,
    }
    for name in ("temporal", "dockerd"):
        if name in request.fixturenames:
            values |= request.getfixturevalue(name).settings
    return Settings(**values | overrides)
