"""Tasks: the list, one task's page, and its review."""

from itertools import islice
from typing import Any, Literal

from fastapi import Response

from midwatch.console import charts
from midwatch.console.code import Highlighter, diff_rows
from midwatch.console.request_context import After, FormDep, RequestContext, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.page import PAGE_SIZE
from midwatch.model.review.types import approval_status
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
def list_tasks(req: RequestDep, after: After = None) -> Response:
    found = revisions.listing(*req.service_args, after, PAGE_SIZE)
    latest = {
        task["name"]: requests.listing(*req.service_args, task=task["name"], limit=1)["items"]
        for task in found["items"]
    }
    return req.page("tasks.html", found=found, latest=latest)


@router.get("/tasks/{name}")
def show_task(req: RequestDep, name: str) -> Response:
    return req.page("task.html", **_task_values(req, name))


@router.get("/tasks/{name}/review")
def show_review(req: RequestDep, name: str) -> Response:
    found, highlighter = review(*req.service_args, name), Highlighter()
    return req.page(
        "review.html",
        **_task_values(req, name),
        review=found,
        standing=approval_status(found),
        highlight=highlighter.lines,
        diff_rows=diff_rows,
    )


@router.form("/tasks/{name}/approve")
def approve(req: RequestDep, form: FormDep, name: str) -> Response:
    revisions.approve(*req.service_args, name, form.text("digest"))
    return req.redirect("tasks", name, done="approved")


@router.form("/tasks/{name}/revoke")
def revoke(req: RequestDep, name: str) -> Response:
    revisions.revoke(*req.service_args, name)
    return req.redirect("tasks", name, done="revoked")


@router.form("/tasks/{name}/run")
def run_now(req: RequestDep, form: FormDep, name: str) -> Response:
    params = {param: value for param, value in form.with_prefix("param.").items() if value}
    record = requests.start(*req.service_args, name, params, key=form.idempotency_key)
    return req.redirect("runs", record["id"])


@router.form("/tasks/{name}/schedule/{verb}")
def control_schedule(req: RequestDep, name: str, verb: Literal["pause", "resume"]) -> Response:
    schedule_state.set_paused(*req.service_args, name, verb == "pause")
    return req.redirect("tasks", name, done=f"{verb}d")


def _task_values(req: RequestContext, name: str) -> dict[str, Any]:
    detail = details.task(*req.service_args, name)
    recent = requests.listing(*req.service_args, task=name, limit=_CHARTED)["items"]
    schedule = Schedule.of(detail.spec)
    ahead = islice(schedule.times_after(req.now), _TIMES_AHEAD) if schedule else ()
    longest = max((float(run["usage"]["sandbox_seconds"]) for run in recent), default=0)
    return {
        "task": detail.view,
        "spec": detail.spec,
        "recent": recent,
        "top": charts.ceiling(longest, seconds=True),
        "ahead": list(ahead),
    }
