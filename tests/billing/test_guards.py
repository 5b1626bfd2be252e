"""Calls every route of the OpenAPI document with every kind of key.

A route that is not listed here is held to the strictest rule that fits it: a tenant's things are
read by its keys and changed by its owner, and all else is the operator's.
"""

from contextlib import closing

import pytest
from fastapi.routing import iter_route_contexts

from midwatch.api.app import create_app
from midwatch.api.dependencies import TENANT, CallerDep
from midwatch.model.access import Role
from midwatch.service.tenants import accounts, api_keys
from tests.billing.routes import routes_of
from tests.billing.sample_tenant import create_sample_tenant, rows_of
from tests.support import web
from tests.support.serving import serving

OPERATOR = {Role.OPERATOR}
OWNER = OPERATOR | {Role.OWNER}
DEVELOPER = OWNER | {Role.DEVELOPER}
BILLING = OPERATOR | {Role.BILLING}

EXCEPTIONS = {
    "POST ~/tasks": DEVELOPER,
    "DELETE ~/tasks/{task}": DEVELOPER,
    "POST ~/one-offs": DEVELOPER,
    "POST ~/runs": DEVELOPER,
    "POST ~/runs/{run}/cancel": DEVELOPER,
    "POST ~/runs/{run}/retry": DEVELOPER,
    "POST ~/backfills": DEVELOPER,
    "POST ~/backfills/plan": DEVELOPER,
    "POST ~/backfills/{backfill}/cancel": DEVELOPER,
    "POST ~/runs/{run}/pause": DEVELOPER,
    "POST ~/runs/{run}/resume": DEVELOPER,
    "POST ~/runs/{run}/restrict": DEVELOPER,
    "POST ~/tasks/{task}/schedule/pause": DEVELOPER,
    "POST ~/tasks/{task}/schedule/resume": DEVELOPER,
    "PUT ~/workspaces/{workspace}/content": DEVELOPER,
    "POST ~/workspaces/{workspace}/download": DEVELOPER,
    "POST ~/workspaces/{workspace}/push": DEVELOPER,
    "POST ~/workspaces/{workspace}/restore": DEVELOPER,
    "POST ~/runs/{run}/undo": DEVELOPER,
    "POST ~/storage/verify": DEVELOPER,
    "POST ~/audit/verify": DEVELOPER,
    "POST ~/console-links": DEVELOPER | BILLING,
    "GET ~/keys": OWNER,
    "DELETE /v1/keys/{key_id}": OWNER,
    "PUT ~/tier": OPERATOR,
    "PUT ~/billing-id": OPERATOR,
    "POST ~/suspend": OPERATOR,
    "POST ~/resume": OPERATOR,
    "DELETE ~": OPERATOR,
    "POST ~/usage/resend": OPERATOR,
    "GET ~/usage": DEVELOPER | BILLING,
    "GET ~/usage/allowance": DEVELOPER | BILLING,
    "GET /v1/usage": BILLING,
    "GET /v1/usage/events": BILLING,
}

SHORT_LISTS = {TENANT + "/runs/{run_id}/denials"}  # The gateway keeps only so many kinds.

# Ids that mean the same thing in any tenant's path. Names are each tenant's own to choose.
IDS = {"run", "backfill", "run_id", "gate", "key_id", "digest"}
NAMES = {"tenant", "task", "workspace", "name"}


def allowed(route):
    strictest = DEVELOPER if route.method == "GET" else OWNER
    default = strictest if route.path.startswith(TENANT) else OPERATOR
    return EXCEPTIONS.get(str(route).replace(TENANT, "~"), default)


class RouteChecker:
    def __init__(self, ctx, operator, url):
        self.http = web.client(base_url=url)
        self.routes = routes_of(self.http.get("/openapi.json").json())
        accounts.bootstrap(ctx)
        self.tenant, self.names = create_sample_tenant(ctx, "victim")
        create_sample_tenant(ctx, "other")

        def key(role, tenant):
            return api_keys.create(ctx, operator, None if role.spans_tenants else tenant, role)[
                "key"
            ]

        self.keys = {role: key(role, "victim") for role in Role}
        self.foreign = {role: key(role, "other") for role in (Role.OWNER, Role.DEVELOPER)}

    def call(self, route, key, filters=(), **names):
        request = route.request(self.names | names)
        request["params"].update(filters)
        request["headers"] |= {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.request(**request)

    def gaps(self):
        """Each call that should have been refused, and was not."""
        for route in self.routes:
            for who, key, names, refusals in self._unauthorized_callers(route):
                reply = self.call(route, key, **names)
                if reply.status_code not in refusals:
                    yield f"{route} gave {who} {reply.status_code} {reply.text[:150]}"

    def _unauthorized_callers(self, route):
        yield "no key", None, {}, {401}
        yield "an unknown key", "mw_0_0", {}, {401}
        for role in set(Role) - allowed(route):
            yield f"the role {role}", self.keys[role], {}, {403}
        for role, key in self.foreign.items():
            if "tenant" in route.path_names:
                yield f"another tenant's {role}", key, {}, {403}
            if IDS & set(route.path_names) and role in allowed(route):
                yield f"another tenant's {role}, by id,", key, {"tenant": "other"}, {404}


@pytest.fixture
def checker(temporal, ctx, operator, clock, url):
    checker = RouteChecker(ctx, operator, url)
    with closing(checker.http):
        yield checker


def test_no_route_serves_a_key_that_it_should_not(ctx, checker):
    unknown = {name for route in checker.routes for name in route.path_names} - IDS - NAMES
    assert not unknown, (
        "Give these parameters a real value in `create_sample_tenant`, and list them above."
    )
    before = rows_of(ctx, checker.tenant)
    gaps = "\n".join(checker.gaps())
    assert not gaps, gaps

    # A key that uses the victim's names and ids in its own tenant reaches none of its data.
    for route in (route for route in checker.routes if Role.OWNER in allowed(route)):
        filters = {name: checker.names[name] for name in IDS if route.takes(name)}
        reply = checker.call(route, checker.foreign[Role.OWNER], filters, tenant="other")
        assert reply.status_code < 500, route
        if reply.is_success and route.method == "GET":
            assert not any(mark in reply.text for mark in ("victim wrote", checker.tenant.id)), (
                route
            )
            assert checker.names["run"] not in reply.text, route
    assert rows_of(ctx, checker.tenant) == before


def test_every_route_serves_the_roles_that_it_should(checker):
    """This also shows that the requests that other keys were refused are valid."""
    for route in sorted(checker.routes, key=lambda route: route.method != "GET"):
        names = {"tenant": "nobody"} if str(route) == f"DELETE {TENANT}" else {}
        for role in sorted(allowed(route)):
            reply = checker.call(route, checker.keys[role], **names)
            assert reply.status_code not in (401, 403, 500), f"{route} as {role}: {reply.text}"
            assert reply.is_success or route.method != "GET", f"{route} as {role}: {reply.text}"


def test_the_checker_finds_a_route_that_forgets_its_check(temporal, ctx, operator, clock):
    app = create_app(ctx)

    @app.post(TENANT + "/runs/{run}/forgetful")
    def forgetful(caller: CallerDep, tenant: str, run: str) -> None:
        pass

    with serving(app) as url:
        checker = RouteChecker(ctx, operator, url)
        checker.routes = [route for route in checker.routes if "forgetful" in route.path]
        with closing(checker.http):
            served = sorted(gap.partition(" gave ")[2] for gap in checker.gaps())
    assert served == [
        "another tenant's developer 200 null",
        "another tenant's owner 200 null",
        "another tenant's owner, by id, 200 null",
        "the role billing 200 null",
        "the role developer 200 null",
    ]


def test_the_document_has_every_route_of_the_api_and_every_list_is_paged(ctx):
    app = create_app(ctx)
    routes = routes_of(app.openapi())
    served = {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(app.routes)
        if (route.path_format or "").startswith("/v1/")
        for method in route.methods
    }
    assert served == {str(route) for route in routes}
    for route in (route for route in routes if route.method == "GET"):
        reply = route.operation["responses"]["200"]["content"].get("application/json", {})
        schema = route.resolved(reply.get("schema", {}))
        assert schema.get("type") != "array" or route.path in SHORT_LISTS, f"{route} has no pages"
        if "next" in schema.get("properties", {}):
            assert all(map(route.takes, ("after", "limit"))), route
