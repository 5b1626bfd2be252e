"""A task's backfills: the dry run, starting one, and cancelling it."""

from collections.abc import Mapping
from datetime import date, timedelta

from fastapi import Response

from midwatch.console.request_context import FormDep, RequestDep
from midwatch.console.routing import Pages
from midwatch.model.errors import Invalid
from midwatch.model.pipelines.views import MAX_PARALLEL
from midwatch.service.pipelines import backfilling
from midwatch.service.reports import details

router = Pages()


@router.get("/tasks/{name}/backfill")
def plan(req: RequestDep, name: str) -> Response:
    """The form, and for the days that it names, the dry run."""
    detail, today = details.task(*req.service_args, name), req.now.date()
    week = {"first": str(today - timedelta(days=7)), "last": str(today - timedelta(days=1))}
    fields = {**week, "parallel": "1", **req.browser.request.query_params}
    try:
        planned, refusal = backfilling.plan(*req.service_args, _wanted(name, fields)), None
    except Invalid as error:
        planned, refusal = None, str(error)
    return req.page(
        "backfill.html",
        task=detail.view,
        params=detail.pipeline_params,
        fields=fields,
        plan=planned,
        refusal=refusal,
        max_parallel=MAX_PARALLEL,
    )


@router.form("/tasks/{name}/backfill")
def start(req: RequestDep, form: FormDep, name: str) -> Response:
    task = details.task(*req.service_args, name).view["name"]
    backfilling.start(*req.service_args, _wanted(task, form.with_prefix("")))
    return req.redirect("tasks", task)


@router.form("/backfills/{backfill_id}/cancel")
def cancel(req: RequestDep, backfill_id: str) -> Response:
    return req.redirect("tasks", backfilling.cancel(*req.service_args, backfill_id)["task"])


def _wanted(task: str, fields: Mapping[str, str]) -> backfilling.Wanted:
    try:
        first, last = (date.fromisoformat(fields.get(key, "")) for key in ("first", "last"))
    except ValueError:
        raise Invalid("A day is missing or is not a date; write it like 2027-01-31.") from None
    if (parallel := fields.get("parallel") or "1") not in map(str, range(1, MAX_PARALLEL + 1)):
        raise Invalid(f"That many due times cannot run at once; give 1 to {MAX_PARALLEL}.")
    params = {
        key.removeprefix("param."): value
        for key, value in fields.items()
        if key.startswith("param.") and value
    }
    return backfilling.Wanted(task, first, last, int(parallel), bool(fields.get("rerun")), params)
