from midwatch.records import environments
from midwatch.service.dependencies import builds
from midwatch.service.dependencies.build_log import BuildLog
from tests.dependencies.test_builds import finish
from tests.support.clock import Clock
from tests.support.simulator import Simulator


def test_a_tasks_page_shows_its_build_and_then_its_packages(temporal, ctx, tenant, console):
    ctx.now = Clock()
    Simulator(ctx).task(tenant, dependencies={"python": ["rich"]})
    with ctx.db.read() as tx:
        build = environments.find(tx, tenant_id=tenant.id)
    attempt, user = builds.place(ctx, build.id), console()
    BuildLog(ctx, attempt).say("<b>Resolved</b> 1 package")
    words = user.page("/tasks/report").words
    assert "Dependencies being installed The installers' output <b>Resolved</b> 1 package" in words

    finish(ctx, attempt, "14.0")
    assert "Installed versions rich14.0" in user.page("/tasks/report").words
