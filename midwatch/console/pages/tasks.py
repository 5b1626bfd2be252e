"""Tasks: the list, one task's page, and its review."""

from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import Query, Response

from midwatch.console import charts
from midwatch.console.code import Highlighter, diff_rows
from midwatch.console.request_context import After, FormDep, RequestContext, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.errors import Conflict, NotFound
from midwatch.model.page import PAGE_SIZE
from midwatch.model.pipelines.views import BackfillView
from midwatch.model.review.types import approval_status
from midwatch.model.schedules.cron import Schedule
from midwatch.model.units import format_time
from midwatch.service.dependencies import packages
from midwatch.service.pipelines import backfilling
from midwatch.service.reports import details
from midwatch.service.runs import requests
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from midwatch.service.tasks.review import review

router = Pages()

_Digest = Annotated[str | None, Query(pattern=r"^sha256:[0-9a-f]{64}$")]
_CHARTED = 60
_TIMES_AHEAD = 5
_MAX_BACKFILLS = 2


@router.get("/tasks")
def list_tasks(req: RequestDep, after: After = None) -> Response:
    found = revisions.listing(*req.service_args, after, PAGE_SIZE)
    last_run = partial(requests.listing, *req.service_args, tries=False, limit=1)
    latest = {task["name"]: last_run(task=task["name"])["items"] for task in found["items"]}
    return req.page("tasks.html", found=found, latest=latest)


@router.get("/tasks/{name}")
def show_task(req: RequestDep, name: str) -> Response:
    return _removed(req, name) or req.page(
        "task.html", **_task_values(req, name), backfills=_recent_backfills(req, name)
    )


@router.get("/tasks/{name}/review")
def show_review(req: RequestDep, name: str, seen: _Digest = None) -> Response:
    """`seen` is the digest of the revision that this reader was last shown."""
    if removed := _removed(req, name):
        return removed
    found, highlighter = review(*req.service_args, name), Highlighter()
    seen = None if seen == found["digest"] else seen
    return req.page(
        "review.html",
        **_task_values(req, name),
        backfills=[],
        review=found,
        standing=req.people(approval_status(found)),
        highlight=highlighter.lines,
        diff_rows=diff_rows,
        seen=seen,
        since_seen=seen and details.changes_since(*req.service_args, seen, found["digest"]),
    )


@router.form("/tasks/{name}/approve")
def approve(req: RequestDep, form: FormDep, name: str) -> Response:
    digest = form.text("digest")
    try:
        revisions.approve(*req.service_args, name, digest)
    except Conflict:
        if digest == revisions.get(*req.service_args, name)["digest"]:
            raise
        return req.redirect("tasks", name, "review", seen=digest)
    return req.redirect("tasks", name, done="approved")


@router.form("/tasks/{name}/revoke")
def revoke(req: RequestDep, name: str) -> Response:
    revisions.revoke(*req.service_args, name)
    return req.redirect("tasks", name, done="revoked")


@router.form("/tasks/{name}/run")
def run_now(req: RequestDep, form: FormDep, name: str, pipeline: bool = False) -> Response:
    params = {param: value for param, value in form.with_prefix("param.").items() if value}
    record = requests.start(
        *req.service_args, name, params, key=form.idempotency_key, pipeline=pipeline
    )
    return req.redirect("runs", record["id"])


@router.form("/tasks/{name}/schedule/{verb}")
def control_schedule(req: RequestDep, name: str, verb: Literal["pause", "resume"]) -> Response:
    schedule_state.set_paused(*req.service_args, name, verb == "pause")
    return req.redirect("tasks", name, done=f"{verb}d")


def _removed(req: RequestContext, name: str) -> Response | None:
    """Redirect a removed task's page to its runs, since their pages still link to it."""
    try:
        revisions.get(*req.service_args, name)
    except NotFound:
        if not requests.listing(*req.service_args, task=name, limit=1)["items"]:
            raise
        notice = req.notice(
            ("idle", f"The task {name} was removed, or only tried. These are its runs.")
        )
        return req.redirect("runs", task=name, notice=notice)
    return None


def _recent_backfills(req: RequestContext, name: str) -> list[BackfillView]:
    found = backfilling.listing(*req.service_args, name, None, _MAX_BACKFILLS)["items"]
    cutoff = format_time(req.now - timedelta(days=7))
    return [each for each in found if (each["finished_at"] or cutoff) >= cutoff]


def _task_values(req: RequestContext, name: str) -> dict[str, Any]:
    detail = details.task(*req.service_args, name)
    recent = requests.listing(*req.service_args, task=name, tries=False, limit=_CHARTED)["items"]
    schedule = Schedule.of(detail.spec)
    ahead = islice(schedule.times_after(req.now), _TIMES_AHEAD) if schedule else ()
    longest = max((float(run["usage"]["sandbox_seconds"]) for run in recent), default=0)
    return {
        "task": detail.view,
        "spec": detail.spec,
        "environment": detail.view["approved_digest"] and packages.get(*req.service_args, name),
        "recent": recent,
        "top": charts.ceiling(longest, seconds=True),
        "ahead": list(ahead),
    }
