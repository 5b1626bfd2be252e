"""A build's limits, lowered, with the real installer in the real sandbox."""

from contextlib import closing
from datetime import timedelta

import pytest

from midwatch.model.units import MiB
from midwatch.sandbox.registry import Sandboxes
from midwatch.service.attempts.executor import Executor
from midwatch.service.dependencies import builds, installation
from tests.dependencies.test_builds import builds_of, sim
from tests.support.registries import PythonIndex, sdist

__all__ = ["sim"]

ENDLESS = "import time; open('/tmp/large', 'wb').write(bytes(64 << 20)); time.sleep(900)"


@pytest.fixture
def overrides(upstreams):
    return upstreams.settings


@pytest.mark.parametrize(
    ("module", "limit", "value", "message"),
    [
        (builds, "TIMEOUT", timedelta(seconds=2), "Installing took over 2s; declare packages"),
        (installation, "MAX_DISK", 32 * MiB, "32MiB"),
    ],
    ids=["time", "disk"],
)
def test_an_installer_that_passes_a_limit_is_stopped(
    dockerd, sim, ctx, tenant, upstreams, monkeypatch, module, limit, value, message
):
    monkeypatch.setattr(module, limit, value)
    index = PythonIndex(upstreams.host(), [sdist("endless", "1.0", ENDLESS)])
    sim.task(tenant, dependencies={"python": ["endless"], "index": index.url})
    attempt = builds.place(ctx, builds_of(ctx, tenant)[0].id)

    with closing(Sandboxes(ctx.settings, tenant.id, attempt.host_id)) as sandboxes:
        host = Executor(ctx, attempt.host_id, sandboxes, take_sandbox=None, gateway=None)
        installation.Installer(host).install(attempt)
        assert not sandboxes.ids()
    [build] = builds_of(ctx, tenant)
    assert (build.status, message in build.message) == ("failed", True), build.message
