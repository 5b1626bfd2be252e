import re
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from midwatch import Client
from midwatch.api.app import create_app
from midwatch.service.tenants import accounts, api_keys
from tests.console.client import Page, add_run
from tests.support import web

OPEN_TO_ALL = {"/sign-in", "/sign-in/{token}", "/openapi.json", "/healthz", "/readyz", "/metrics"}
VERBS = {"tasks": "pause", "runs": "cancel", "gates": "allow"}


@pytest.fixture
def routes(ctx, tenant, owner):
    """Every route of the console, aimed at `tenant`'s resources, so that none can go unguarded."""
    owner.client.tasks.apply({"nightly": {"command": "true"}})
    owner.client.files.write("a.txt", b"private")
    run = add_run(ctx, tenant, "nightly")
    found = []
    for route in iter_route_contexts(create_app(ctx).routes):
        path = route.path_format
        if path not in OPEN_TO_ALL and not path.startswith(
            ("/v1/", "/static", "/codec", "/hooks/")
        ):
            names = {"name": "nightly", "run_id": run.id, "workspace": "default", "gate_id": "g"}
            address = path.format(**names, backfill_id="b", verb=VERBS.get(path.split("/")[1]))
            query = "?tenant=acme&path=a.txt&version=1&offset=0"
            found += [(method, address + query) for method in route.methods]
    assert len(found) > 30
    return found


def ask(console, method, address):
    if method == "GET":
        return console.get(address)
    return console.submit(address, files={"file": ("b.txt", b"new")})


def test_no_route_serves_an_anonymous_user_a_forged_form_or_another_tenant(
    ctx, operator, console, routes
):
    accounts.create(ctx, operator, "rival", "free")
    anonymous, owner, rival = console(None), console(), console("owner", "rival")
    for method, address in routes:
        assert ask(anonymous, method, address).headers["Location"].startswith("/sign-in"), address
        if not address.startswith("/sign-out"):
            assert ask(rival, method, address).status_code == 403, address
        if method == "POST":
            elsewhere = {"Sec-Fetch-Site": "same-site"}
            forgeries = [({}, {}), ({"csrf": rival.csrf}, {}), ({"csrf": owner.csrf}, elsewhere)]
            for fields, headers in forgeries:
                reply = owner.post(address, data=fields, headers=headers)
                assert (reply.status_code, "another site" in reply.text) == (403, True), address


def test_roles_are_those_of_the_api(console, routes):
    def refused(role):
        user = console(role)
        return {
            re.sub(r"\?.*", "", address)
            for method, address in routes
            if "sign-out" not in address and ask(user, method, address).status_code == 403
        }

    everything = {re.sub(r"\?.*", "", address) for _, address in routes}
    assert everything - refused("billing") == {
        "/",
        "/usage",
        "/usage/all",
        "/usage.csv",
        "/sign-out",
    }
    assert refused("owner") == {"/tenants", "/usage/all"}
    approving = {"/tasks/nightly/approve", "/tasks/nightly/revoke", "/gates/g/allow"}
    assert refused("developer") == {"/tenants", "/usage/all", *approving}
    assert refused("operator") == set()


def test_every_page_has_a_strict_policy_and_none_is_in_the_openapi_document(console, routes):
    owner = console()
    for address in (address for method, address in routes if method == "GET"):
        reply = owner.get(address)
        assert reply.status_code < 500, address
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|http|data:", policy)
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert not [path for path in owner.get("/openapi.json").json()["paths"] if "sign-in" in path]


def test_a_link_signs_in_once_and_only_for_ten_minutes(ctx, owner, console):
    link, late = owner("console", json=True)["url"], owner("console").stdout.strip()
    first, second = console(None), console(None)
    arrival = first.get(link)
    assert re.search("HttpOnly.*SameSite=lax", arrival.headers["Set-Cookie"])
    assert "midwatch init" in first.page("/").text
    assert "used up" in second.get(link).text
    ctx.now = lambda: datetime.now(UTC) + timedelta(minutes=11)
    assert second.get(late).status_code == 401
    assert (first.get("/").status_code, second.get("/").status_code) == (200, 303)
    ctx.now = lambda: datetime.now(UTC) + timedelta(days=31)
    assert first.get("/").status_code == 303


def test_a_link_that_another_site_opens_asks_before_it_signs_in(owner, console):
    link, user = owner("console").stdout.strip(), console(None)
    assert "Use it only if" in user.get(link, headers={"Sec-Fetch-Site": "cross-site"}).text
    assert (user.post(link).status_code, user.get("/").status_code) == (403, 303)
    user.submit(link)
    assert user.get("/").status_code == 200


def test_a_session_ends_with_its_key_or_on_signing_out(ctx, operator, console, url):
    revoked, leaving = console(), console()
    cookies = dict(leaving.cookies)
    api_keys.revoke(ctx, operator, revoked.key["id"])
    leaving.submit("/sign-out")
    assert revoked.get("/runs").headers["Location"] == "/sign-in?next=%2Fruns"
    assert web.get(f"{url}/runs", cookies=cookies).status_code == 303
    assert "unknown or was revoked" in revoked.submit("/sign-in", key=revoked.key["key"]).text


def test_sign_in_leads_back_only_to_this_site(console):
    user = console()
    for wanted in (
        "//evil.test",
        "/\\evil.test",
        "/\t/evil.test",
        "https://evil.test",
        "/runs?a=1",
    ):
        address = httpx.URL("/sign-in", params={"next": wanted})
        landing = user.submit(address, key=user.key["key"]).headers["Location"]
        assert landing == (wanted if wanted.startswith("/runs") else "/")


def test_an_operator_opens_any_run_but_a_link_for_one_tenant_opens_no_other(
    ctx, operator, tenant, owner, console, url
):
    accounts.create(ctx, operator, "rival", "free")
    owner.client.tasks.apply({"nightly": {"command": "true"}})
    run, admin, guest = add_run(ctx, tenant, "nightly"), console("operator"), console(None)
    assert "/tasks/nightly?tenant=acme" in admin.page(f"/runs/{run.id}").links
    with Client(url, admin.key["key"], tenant="rival") as client:
        guest.get(client.console.link())
    assert "rival" in guest.page("/").text
    assert guest.get(f"/runs/{run.id}").status_code == 404
    assert guest.get("/usage/all").status_code == 403


def test_a_wrong_address_gets_a_page_that_says_why(console):
    user = console()
    for address, status, words in (
        ("/runs/none", 404, "There is no run"),
        ("/runs?status=odd", 422, "wrong status"),
        ("/tasks/%00", 422, "not a valid task name"),
        ("/files/default?path=../x", 422, "not inside the workspace"),
        ("/files/default?version=99999999999999999999", 422, "wrong version"),
        ("/usage?month=0000-01", 422, "month"),
        ("/audit?after=x", 422, "entry's number"),
    ):
        reply = user.get(address)
        assert (reply.status_code, words in Page(reply.text).text) == (status, True), address
