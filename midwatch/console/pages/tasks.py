"""Tasks: the list, one task's page, and its review."""

from itertools import islice
from typing import Any, Literal

from fastapi import Response

from midwatch.console import charts
from midwatch.console.code import Highlighter, diff_rows
from midwatch.console.request_context import After, FormDep, RequestContext, VisitDep
from midwatch.console.routing import Pages
from midwatch.model.page import PAGE_SIZE
from midwatch.model.review.types import standing
from midwatch.model.schedules.cron import Schedule
from midwatch.service.reports import details
from midwatch.service.runs import requests
from midwatch.service.schedules import schedule_state
from midwatch.service.tasks import revisions
from midwatch.service.tasks.review import review

router = Pages()

_CHARTED = 60
_TIMES_AHEAD = 5


@router.get("/tasks")
def list_tasks(visit: VisitDep, after: After = None) -> Response:
    found = revisions.listing(*visit.asking, after, PAGE_SIZE)
    latest = {
        task["name"]: requests.listing(*visit.asking, task=task["name"], limit=1)["items"]
        for task in found["items"]
    }
    return visit.page("tasks.html", found=found, latest=latest)


@router.get("/tasks/{name}")
def show_task(visit: VisitDep, name: str) -> Response:
    return visit.page("task.html", **_about(visit, name))


@router.get("/tasks/{name}/review")
def show_review(visit: VisitDep, name: str) -> Response:
    found, highlighter = review(*visit.asking, name), Highlighter()
    return visit.page(
        "review.html",
        **_about(visit, name),
        review=found,
        standing=standing(found),
        highlight=highlighter.lines,
        diff_rows=diff_rows,
    )


@router.form("/tasks/{name}/approve")
def approve(visit: VisitDep, form: FormDep, name: str) -> Response:
    revisions.approve(*visit.asking, name, form.text("digest"))
    return visit.go("tasks", name, done="approved")


@router.form("/tasks/{name}/revoke")
def revoke(visit: VisitDep, name: str) -> Response:
    revisions.revoke(*visit.asking, name)
    return visit.go("tasks", name, done="revoked")


@router.form("/tasks/{name}/run")
def run_now(visit: VisitDep, form: FormDep, name: str) -> Response:
    params = {param: value for param, value in form.below("param.").items() if value}
    record = requests.start(*visit.asking, name, params, key=form.once)
    return visit.go("runs", record["id"])


@router.form("/tasks/{name}/schedule/{verb}")
def steer_schedule(visit: VisitDep, name: str, verb: Literal["pause", "resume"]) -> Response:
    schedule_state.set_paused(*visit.asking, name, verb == "pause")
    return visit.go("tasks", name, done=f"{verb}d")


def _about(visit: RequestContext, name: str) -> dict[str, Any]:
    detail = details.task(*visit.asking, name)
    recent = requests.listing(*visit.asking, task=name, limit=_CHARTED)["items"]
    schedule = Schedule.of(detail.spec)
    ahead = islice(schedule.times_after(visit.now), _TIMES_AHEAD) if schedule else ()
    longest = max((float(run["usage"]["sandbox_seconds"]) for run in recent), default=0)
    return {
        "task": detail.view,
        "spec": detail.spec,
        "recent": recent,
        "top": charts.ceiling(longest, seconds=True),
        "ahead": list(ahead),
    }
