import pytest

from midwatch.service import logs
from tests.support.clock import Clock
from tests.workspaces.driver import WorkspaceDriver


@pytest.fixture
def overrides(upstreams):
    return upstreams.settings


@pytest.fixture
def ws(request, ctx):
    ctx.now = Clock()
    return WorkspaceDriver(ctx, request.getfixturevalue("tenant"))


@pytest.fixture
def job(ctx, ws):
    """An attempt that has written these files, printed this, and exited with 0."""

    def job(files=(), stdout=b"", **keys):
        started = ws.start(**keys)
        for path, content in dict(files).items():
            started.guest.write(path, content)
        log = logs.LogWriter(ctx, started.attempt)
        log.write(logs.STDOUT, stdout, len(stdout))
        log.finish()
        started.sync_out()
        return started

    return job
