"""Runs: the list, one run's page, its output, and controlling it."""

import zlib
from base64 import b64decode
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Query, Response
from fastapi.responses import JSONResponse

from midwatch.console import charts, output, pipeline_chart
from midwatch.console.changes import changes_between
from midwatch.console.downloads import attachment
from midwatch.console.request_context import After, FormDep, RequestContext, RequestDep
from midwatch.console.results import PREVIEW, results_of
from midwatch.console.routing import Pages
from midwatch.model.errors import NotFound
from midwatch.model.pipelines.views import Pipeline
from midwatch.model.runs.run import OPEN, LogPage, Restriction, Status
from midwatch.service import logs
from midwatch.service.audit import audit_entries
from midwatch.service.pipelines import backfilling, pipeline_runs
from midwatch.service.reports import details
from midwatch.service.reports.details import RunDetail
from midwatch.service.runs import control, gates, requests
from midwatch.service.workspaces import history, undo

router = Pages()

_Offset = Annotated[int, Query(ge=0, lt=2**62)]
_PAGE_SIZE = 50
_MAX_AUDIT_ENTRIES = 200
_MAX_GATES = 1000
_MAX_RESULTS = 4


@router.get("/runs")
def list_runs(
    req: RequestDep,
    task: str | None = None,
    status: Status | None = None,
    backfill: str | None = None,
    after: After = None,
) -> Response:
    of_backfill = backfilling.get(*req.service_args, backfill) if backfill is not None else None
    found = requests.listing(
        *req.service_args,
        task=task,
        status=status,
        backfill=backfill,
        after=after,
        limit=_PAGE_SIZE,
    )
    return req.page("runs.html", found=found, task=task, status=status, backfill=of_backfill)


@router.get("/runs/{run_id}")
def show_run(req: RequestDep, run_id: str, offset: _Offset | None = None) -> Response:
    detail = details.run(*req.service_args, run_id)
    run, pipeline = detail.record, pipeline_runs.get(*req.service_args, run_id)
    log = logs.read(*req.service_args, run_id, -output.WINDOW if offset is None else offset)
    try:
        changes = changes_between(req, run["workspace"], run=run_id)
    except NotFound:  # It has not ended, or it left no files.
        changes = None
    has_result = changes and run["status"] in (Status.SUCCEEDED, *OPEN)
    waiting = gates.waiting(*req.service_args, None, _MAX_GATES)["items"]
    return req.page(
        "run.html",
        run=run,
        detail=detail,
        state_key=_state_key(detail, pipeline),
        pipeline=pipeline,
        layers=pipeline_chart.layers(pipeline),
        steps=charts.step_chart(detail.steps, req.ctx.now()),
        gates=[gate for gate in waiting if gate["run"] == run_id],
        window=output.window(log),
        window_size=output.WINDOW,
        following=offset is None,
        changes=changes,
        results=list(islice(results_of(req, run, PREVIEW), _MAX_RESULTS)) if has_result else [],
        version_before=history.version_before(*req.service_args, run_id),
        undone=audit_entries.listing(*req.service_args, run=run_id, kind="run.undone")["items"],
        denials=details.denials(*req.service_args, run_id),
        requests=audit_entries.listing(
            *req.service_args, run=run_id, kind="request", limit=_PAGE_SIZE
        ),
        audit_log=audit_entries.listing(*req.service_args, run=run_id, limit=_MAX_AUDIT_ENTRIES),
        temporal_url=_temporal_url(req, detail),
    )


@router.get("/runs/{run_id}/news")
def poll_run(req: RequestDep, run_id: str, offset: _Offset, attempt: int = 0) -> Response:
    """For the page's script: the output from `offset`, and a key that changes with the run."""
    log = logs.read(*req.service_args, run_id, offset)
    if log["size"] - offset > 4 * output.WINDOW:  # The job prints faster than anyone reads.
        log = logs.read(*req.service_args, run_id, -output.WINDOW)
    pipeline = pipeline_runs.get(*req.service_args, run_id)
    state_key = _state_key(details.run(*req.service_args, run_id), pipeline)
    return JSONResponse({**output.window(log, attempt), "state_key": state_key})


@router.get("/runs/{run_id}/log")
def download_log(req: RequestDep, run_id: str) -> Response:
    def content(page: LogPage) -> Iterator[bytes]:
        size = page["size"]
        while page["start"] < size:
            yield b"".join(b64decode(chunk["data"]) for chunk in page["chunks"])
            page = logs.read(*req.service_args, run_id, page["end"])

    return attachment(f"{run_id}.log", content(logs.read(*req.service_args, run_id, 0)))


@router.get("/runs/{run_id}/files")
def show_files(req: RequestDep, run_id: str) -> Response:
    return req.redirect("files", requests.get(*req.service_args, run_id)["workspace"], run=run_id)


@router.form("/runs/{run_id}/undo")
def undo_run(req: RequestDep, run_id: str) -> Response:
    clashes = [("held", text) for text in undo.undo(*req.service_args, run_id)["warnings"]]
    notice = req.notice(
        *clashes or [("good", "None of this run's changes is left in the workspace.")]
    )
    return req.redirect("runs", run_id, notice=notice)


@router.form("/runs/{run_id}/retry")
def retry_run(req: RequestDep, run_id: str) -> Response:
    return req.redirect("runs", pipeline_runs.retry(*req.service_args, run_id)["id"])


@router.form("/runs/{run_id}/again")
def run_again(req: RequestDep, form: FormDep, run_id: str) -> Response:
    before = details.run(*req.service_args, run_id)
    task = before.record["task"]
    # A follower may have inherited params that its own task does not declare.
    declared = details.task(*req.service_args, task).spec.params
    params = {name: value for name, value in before.params.items() if name in declared}
    record = requests.start(*req.service_args, task, params, key=form.idempotency_key)
    return req.redirect("runs", record["id"])


@router.form("/runs/{run_id}/restrict")
def restrict(req: RequestDep, form: FormDep, run_id: str) -> Response:
    restriction: Restriction = {
        "deny": [line.strip() for line in form.text("deny").splitlines() if line.strip()],
        "revoke": form.texts("revoke"),
        "budget": form.text("budget").strip() or None,
    }
    control.restrict(*req.service_args, run_id, restriction)
    return req.redirect("runs", run_id, done="restricted")


@router.form("/runs/{run_id}/{verb}")
def control_run(
    req: RequestDep, run_id: str, verb: Literal["cancel", "pause", "resume"]
) -> Response:
    act = {"cancel": control.cancel, "pause": control.pause, "resume": control.resume}[verb]
    is_stopping = act(*req.service_args, run_id)["status"] in OPEN and verb == "cancel"
    return req.redirect("runs", run_id, done="cancelled" if is_stopping else None)


def _state_key(detail: RunDetail, pipeline: Pipeline) -> str:
    """The page is redrawn when this changes, and follows the run until it is `over`."""
    run = detail.record
    statuses = [node["run"]["status"] for node in pipeline["tasks"] if node["run"]]
    sending = sum(each["status"] == "pending" and not each["error"] for each in run["deliveries"])
    if run["status"] not in OPEN and OPEN.isdisjoint(statuses) and not sending:
        return "over"
    decisions = [gate.decision for gate in detail.gates]
    state = repr((len(detail.steps), decisions, statuses, sending))
    return f"{run['status']}.{zlib.crc32(state.encode())}"


def _temporal_url(req: RequestContext, detail: RunDetail) -> str | None:
    settings, workflow = req.ctx.settings, detail.record["workflow_id"]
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
