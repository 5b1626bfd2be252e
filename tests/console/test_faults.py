from midwatch.service.admin import health
from tests.support.hosts import beat


def test_a_fault_is_on_every_page_while_it_lasts_and_only_operators_see_its_detail(
    temporal, ctx, owner, console
):
    owner.task("report", command="true")
    beat(ctx, fault="dockerd at /run/private.sock hangs.")
    health.examine(ctx)
    tenant, operator = console(), console("operator")
    for path in ("/", "/runs"):
        page = tenant.get(path).text
        assert "No host can start a sandbox." in page
        assert "private.sock" not in page
    assert "Something is wrong." in tenant.get("/").text
    assert "private.sock" in operator.get("/runs").text
    beat(ctx)
    assert "Midwatch has a fault" not in tenant.get("/").text
