"""Runs: the list, one run's page, its output, and steering it."""

from base64 import b64decode
from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Query, Response
from fastapi.responses import JSONResponse

from midwatch.console import charts, output
from midwatch.console.changes import changes_between
from midwatch.console.downloads import attachment
from midwatch.console.request_context import After, FormDep, RequestContext, VisitDep
from midwatch.console.routing import Pages
from midwatch.model.errors import NotFound
from midwatch.model.runs.run import OPEN, LogPage, Restriction, Status
from midwatch.service import logs
from midwatch.service.audit import audit_entries
from midwatch.service.reports import details
from midwatch.service.reports.details import RunDetail
from midwatch.service.runs import control, gates, requests

router = Pages()

_Offset = Annotated[int, Query(ge=0, lt=2**62)]
_LISTED = 50
_STORY = 200
_MAX_GATES = 1000


@router.get("/runs")
def list_runs(
    visit: VisitDep, task: str | None = None, status: Status | None = None, after: After = None
) -> Response:
    found = requests.listing(*visit.asking, task=task, status=status, after=after, limit=_LISTED)
    return visit.page("runs.html", found=found, task=task, status=status)


@router.get("/runs/{run_id}")
def show_run(visit: VisitDep, run_id: str, offset: _Offset | None = None) -> Response:
    if visit.may("operate"):  # A notification's link names no tenant.
        visit.tenant = details.tenant_of_run(visit.ctx, visit.caller, run_id) or visit.tenant
    detail = details.run(*visit.asking, run_id)
    run = detail.record
    log = logs.read(*visit.asking, run_id, -output.WINDOW if offset is None else offset)
    try:
        changes = changes_between(visit, run["workspace"], run=run_id)
    except NotFound:  # It has not ended, or it left none.
        changes = None
    waiting = gates.waiting(*visit.asking, None, _MAX_GATES)["items"]
    return visit.page(
        "run.html",
        run=run,
        detail=detail,
        stamp=_stamp(detail),
        steps=charts.step_chart(detail.steps, visit.ctx.now()),
        gates=[gate for gate in waiting if gate["run"] == run_id],
        window=output.window(log),
        window_size=output.WINDOW,
        following=offset is None,
        changes=changes,
        denials=details.denials(*visit.asking, run_id),
        requests=audit_entries.listing(*visit.asking, run=run_id, kind="request", limit=_LISTED),
        story=audit_entries.listing(*visit.asking, run=run_id, limit=_STORY),
        temporal_url=_temporal_url(visit, detail),
    )


@router.get("/runs/{run_id}/news")
def news(visit: VisitDep, run_id: str, offset: _Offset, attempt: int = 0) -> Response:
    """For the page's script: the output from `offset`, and a stamp that tells when to redraw."""
    log = logs.read(*visit.asking, run_id, offset)
    if log["size"] - offset > 4 * output.WINDOW:  # The job prints faster than anyone reads.
        log = logs.read(*visit.asking, run_id, -output.WINDOW)
    stamp = _stamp(details.run(*visit.asking, run_id))
    return JSONResponse({**output.window(log, attempt), "stamp": stamp})


@router.get("/runs/{run_id}/log")
def download_log(visit: VisitDep, run_id: str) -> Response:
    def content(page: LogPage) -> Iterator[bytes]:
        size = page["size"]
        while page["start"] < size:
            yield b"".join(b64decode(chunk["data"]) for chunk in page["chunks"])
            page = logs.read(*visit.asking, run_id, page["end"])

    return attachment(f"{run_id}.log", content(logs.read(*visit.asking, run_id, 0)))


@router.form("/runs/{run_id}/again")
def run_again(visit: VisitDep, form: FormDep, run_id: str) -> Response:
    before = details.run(*visit.asking, run_id)
    record = requests.start(*visit.asking, before.record["task"], before.params, key=form.once)
    return visit.go("runs", record["id"])


@router.form("/runs/{run_id}/restrict")
def restrict(visit: VisitDep, form: FormDep, run_id: str) -> Response:
    more: Restriction = {
        "deny": [line.strip() for line in form.text("deny").splitlines() if line.strip()],
        "revoke": form.texts("revoke"),
        "budget": form.text("budget").strip() or None,
    }
    control.restrict(*visit.asking, run_id, more)
    return visit.go("runs", run_id, done="restricted")


@router.form("/runs/{run_id}/{verb}")
def steer(visit: VisitDep, run_id: str, verb: Literal["cancel", "pause", "resume"]) -> Response:
    act, done = {
        "cancel": (control.cancel, "cancelled"),
        "pause": (control.pause, "paused"),
        "resume": (control.resume, "resumed"),
    }[verb]
    act(*visit.asking, run_id)
    return visit.go("runs", run_id, done=done)


def _stamp(detail: RunDetail) -> str:
    run = detail.record
    return f"{run['status']}.{len(detail.steps)}" if run["status"] in OPEN else "over"


def _temporal_url(visit: RequestContext, detail: RunDetail) -> str | None:
    settings, workflow = visit.ctx.settings, detail.record["workflow_id"]
    if not (settings.temporal_ui_url and workflow and detail.workflow_run_id):
        return None
    steps = (
        "namespaces",
        settings.temporal_namespace,
        "workflows",
        workflow,
        detail.workflow_run_id,
    )
    return "/".join(
        [settings.temporal_ui_url.rstrip("/"), *(quote(s, safe="") for s in steps), "history"]
    )
