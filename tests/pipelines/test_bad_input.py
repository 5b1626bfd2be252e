"""Bad input to the routes for pipelines gets an error that the caller can act on."""

import json

import pytest
from typer.testing import CliRunner

from midwatch.api.app import create_app
from midwatch.cli.main import app
from midwatch.model.access import Role
from midwatch.model.errors import Conflict
from midwatch.service.tenants import api_keys
from tests.pipelines.conftest import NIGHTLY
from tests.support import web
from tests.support.postgres import on_both_databases
from tests.support.serving import serving

TEXTS = ("", "a\0b", "\ud800", "x" * 200_000)
SEGMENTS = ("a%00b", "%ED%A0%80", "x" * 5000)
DAYS = ("0001-01-01", "9999-12-31", "2024-02-30", 10**30, None, *TEXTS)
PARAMS = (
    {"P": "a\0"},
    {"P": "\ud800"},
    {"P": "x" * 200_000},
    {"P": 1},
    {"Q\0": ""},
    {"\ud800": ""},
)
BACKFILL = {"task": "report", "first": "2024-03-01", "last": "2024-03-02"}
RUN = {"task": "report", "pipeline": True}


def bad_requests():
    backfills = {"task": TEXTS, "first": DAYS, "last": DAYS, "params": PARAMS}
    backfills["parallel"] = (0, -1, 10**30, "many")
    runs = {"task": TEXTS, "params": PARAMS, "for": ("2024-03-01T03:00+99:00", *DAYS[:4], *TEXTS)}
    for path, good, bad in (
        ("backfills", BACKFILL, backfills),
        ("backfills/plan", BACKFILL, backfills),
        ("runs", RUN, runs),
    ):
        yield from (("POST", path, good | {key: value}) for key in bad for value in bad[key])
    for text in SEGMENTS:
        for path in ("runs/{}/pipeline", "backfills/{}", "tasks/{}/backfills"):
            yield "GET", path.format(text), {}
        for path in ("runs/{}/retry", "backfills/{}/cancel", "tasks/{}/webhook"):
            yield "POST", path.format(text), {}
        yield "GET", f"tasks/a/backfills?after={text}", {}
    yield "GET", "runs?backfill=a%00b", {}


@on_both_databases
def test_it_is_refused_and_starts_nothing(flow):
    flow.fan_in(**NIGHTLY, params={"P": ""})
    key = api_keys.create(*flow.owner, Role.OWNER)["key"]
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with (
        serving(create_app(flow.ctx)) as url,
        web.client(base_url=f"{url}/v1/tenants/{flow.tenant.name}") as http,
    ):
        assert http.post("backfills/plan", json=BACKFILL, headers=headers).json()["count"] == 2
        for method, path, body in bad_requests():
            reply = http.request(method, path, content=json.dumps(body), headers=headers)
            assert reply.status_code in (400, 404, 422), (path[:40], ascii(body)[:200], reply.text)
            assert len(reply.text) < 500
        assert {http.post(f"{url}/hooks/{text}").status_code for text in SEGMENTS} == {401}
    assert flow.runs() == []


def test_an_id_that_started_a_run_for_another_time_is_refused(flow):
    flow.apply(a=NIGHTLY)
    first = flow.start("a", key="once", for_time="2026-03-03")
    assert flow.start("a", key="once", for_time="2026-03-03T03:00") == first
    with pytest.raises(Conflict, match="choose another id"):
        flow.start("a", key="once", for_time="2026-03-04")


def test_a_dry_run_never_cancels_a_backfill():
    result = CliRunner().invoke(app, ["backfill", "report", "--cancel", "--dry-run"])
    assert result.exit_code == 2
    assert "--cancel has no dry run" in result.output
