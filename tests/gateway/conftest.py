import shutil
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from secrets import token_hex

import pytest

from midwatch.records import notifications
from midwatch.service.attempts.gateway_host import HostGateway
from midwatch.service.notifications import channels
from midwatch.service.secrets import secret_store
from tests.gateway.guest import Guest, running
from tests.support.authority import Authority
from tests.support.upstreams import Host
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def api(authority):
    with closing(Host("api.example.test", authority)) as host:
        yield host


@pytest.fixture
def other(authority):
    with closing(Host("other.test", authority)) as host:
        yield host


@pytest.fixture
def overrides(authority, api, other):
    mapped = {
        f"{host.name}:{port}": f"127.0.0.1:{listener.getsockname()[1]}"
        for host in (api, other)
        for port, listener in host.sockets.items()
    }
    # It leads to a server whose certificate is for another name.
    mapped["impostor.test:443"] = mapped["other.test:443"]
    return {"egress_hosts": mapped, "egress_ca_file": authority.file}


@pytest.fixture(autouse=True)
def _no_real_lookups(monkeypatch):
    """Even if a rule let the wrong name through, no DNS query would leave this machine."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *rest, **more):
        if host not in ("127.0.0.1", "localhost", None):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture
def secret(ctx, operator, tenant):
    """`secret(name, host)` sets one, and gives its value."""

    def put(name, host):
        value = f"real-{token_hex(16)}"
        secret_store.put(ctx, operator, tenant.name, name, {"value": value, "hosts": [host]})
        return value

    return put


@pytest.fixture
def push(ctx, tenant):
    return WorkspaceDriver(ctx, tenant).push


@pytest.fixture
def notifications_of(ctx, operator, tenant, other):
    """`notifications_of(kind)` lists the pending notifications. Nothing delivers them."""
    channels.add(ctx, operator, tenant.name, "ops", f"jsons://{other.name}/")

    def waiting(kind):
        with ctx.db.read() as tx:
            return notifications.where(tx, notifications.outbox.c.kind == kind)

    return waiting


@pytest.fixture
def limits():
    return None


@pytest.fixture
def gateway(ctx, limits):
    with closing(HostGateway(ctx, limits)) as gateway:
        yield gateway


@pytest.fixture
def job(ctx, tenant, gateway):
    """`job(allow=[...])` starts a run of a task with these keys; `job(attempt)` serves that one."""
    folder = Path(tempfile.mkdtemp())  # Short, as a socket's address must be.
    with ExitStack() as guests:

        def start(attempt=None, **keys):
            guest = Guest(ctx, gateway, attempt or running(ctx, tenant, **keys), folder)
            return guests.enter_context(closing(guest))

        yield start
    shutil.rmtree(folder)
