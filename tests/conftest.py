"""Fixtures for every area. A server starts when the first test asks for it, and serves them all."""

import gc
import os
import secrets
import shutil
from contextlib import ExitStack, closing

import hypothesis
import pytest
import structlog

from midwatch.records.database import Database
from midwatch.records.migrations import migrate
from midwatch.service.admin import setup
from midwatch.service.context import open_context
from midwatch.service.tenants import accounts
from midwatch.service.tenants.api_keys import INSTALLATION
from midwatch.settings import Settings
from midwatch.storage.keyring import new_master_key
from tests.support import postgres as postgres_server
from tests.support import services
from tests.support.stack import Stack
from tests.support.transactions import no_network_in_writes
from tests.support.upstreams import Upstreams

# The same examples in every run, and none is timed: the test groups compete for the cores.
hypothesis.settings.register_profile(
    "steady",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("steady")
# By default a logged exception is drawn by Rich with all its locals, which can take a minute.
structlog.dev.ConsoleRenderer.get_active().exception_formatter = structlog.dev.plain_traceback


def pytest_collection_finish():
    """On a busy machine, a garbage collection that scans every imported module takes seconds."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test may reach the developer's own installation, or ask for their AWS role."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("MIDWATCH_", "AWS_")) and name != "MIDWATCH_CONDA_CHANNEL":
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
def dockerd(pytestconfig):
    with services.dockerd(pytestconfig.option.dockerd) as service:
        yield service


@pytest.fixture(scope="session")
def second_dockerd(dockerd):
    """Another host's dockerd, with the same image. dockerd passes its folder's name to a shell."""
    with services.dockerd('host 2\'s $(data) & "more"') as service:
        services.copy_image(dockerd, service)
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
def database():
    """`tests.support.postgres.on_both_databases` replaces this."""
    return "sqlite"


@pytest.fixture
def settings(request, tmp_path_factory, minio, overrides, database):
    """A new home, database and bucket, with `temporal` and `dockerd` if the test uses them."""
    values = {
        "home": tmp_path_factory.mktemp("home"),
        "s3_bucket": f"test-{secrets.token_hex(6)}",
        # Unless the test asked for them, these lead nowhere, and not to the developer's own.
        "temporal_address": "127.0.0.1:0",
        "docker_host": f"unix://{tmp_path_factory.getbasetemp()}/none",
        **minio.settings,
    }
    if database == "postgresql":
        values["database_url"] = request.getfixturevalue("postgres").new_database()
    for name in ("temporal", "dockerd"):
        if name in request.fixturenames:
            values |= request.getfixturevalue(name).settings
    return Settings(**values | overrides)


@pytest.fixture(scope="session")
def empty_records(tmp_path_factory):
    """A migrated SQLite database to copy, which is quicker than migrating one for each test."""
    folder = tmp_path_factory.mktemp("records")
    with closing(Database(f"sqlite:///{folder}/midwatch.db")) as database:
        migrate(database)
    return folder


@pytest.fixture
def ctx(request, settings, empty_records):
    """An installation with no API and no worker."""
    if settings.database_url is None:
        shutil.copytree(empty_records, settings.home / "records")
    new_master_key(settings.master_key_path)
    with open_context(settings) as ctx, no_network_in_writes(ctx):
        setup.prepare(ctx)
        if "temporal" in request.fixturenames:
            setup.prepare_temporal(ctx)
        yield ctx


@pytest.fixture
def operator():
    return INSTALLATION


@pytest.fixture
def tenant(ctx, operator):
    return accounts.create(ctx, operator, "acme", "power")


@pytest.fixture(scope="session")
def upstreams(tmp_path_factory):
    with closing(Upstreams(tmp_path_factory.mktemp("upstreams"))) as upstreams:
        yield upstreams


@pytest.fixture(scope="session")
def stack(tmp_path_factory, dockerd, upstreams):
    """One `midwatch up` for all tests. It takes over `dockerd`, as after a supervisor's crash."""
    home = tmp_path_factory.mktemp("stack")
    with Stack(home, **services.embedded(dockerd), **upstreams.settings) as stack:
        yield stack


@pytest.fixture
def new_stack(tmp_path_factory, dockerd, upstreams):
    """`new_stack(token_ttl=3)` brings up another stack. It only borrows the dockerd."""
    with ExitStack() as stacks:

        def up(**settings):
            borrowed = {"docker_host": dockerd.docker_host, "base_image": dockerd.base_image}
            values = borrowed | upstreams.settings | {"pool_size": 0} | settings
            return stacks.enter_context(Stack(tmp_path_factory.mktemp("stack"), **values))

        yield up


@pytest.fixture
def midwatch(stack, tmp_path):
    """The CLI, in `tmp_path`, as the owner of a new tenant on `stack`."""
    with closing(stack.new_tenant(tmp_path)) as cli:
        yield cli
