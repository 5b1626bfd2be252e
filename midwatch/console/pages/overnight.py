"""The home page: what needs a person, what went wrong, the results, and the timeline."""

from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Literal, NamedTuple

from fastapi import Response
from markupsafe import Markup

from midwatch.console import charts, output
from midwatch.console.reading import Reading
from midwatch.console.request_context import RequestContext, RequestDep
from midwatch.console.results import EXCERPT, results_of
from midwatch.console.routing import Pages
from midwatch.model.errors import MidwatchError
from midwatch.model.names import ONE_OFF_PREFIX
from midwatch.model.page import MAX_PAGE_SIZE
from midwatch.model.reports.overnight import ONE_OFF_RUNS, time_of, yesterday_evening
from midwatch.model.runs.run import Record, TaskView
from midwatch.service import logs
from midwatch.service.reports.overnight import overnight
from midwatch.service.runs import gates, requests
from midwatch.service.tasks import revisions

router = Pages()

_MAX_DRAWN = 5000
_MAX_ROWS = 60
_MAX_GATES = 20
_MAX_EXCERPTS, _EXCERPT_LINES = 9, 6


class TimelineRow(NamedTuple):
    task: TaskView | None  # None for one-off runs, and for a task that was removed.
    name: str
    runs: int
    marks: list[charts.Mark]


@router.get("/")
def home(req: RequestDep, period: Literal["night", "week"] = "night") -> Response:
    if not req.may("read"):
        return req.redirect("usage")
    now = req.now
    since = yesterday_evening(now - timedelta(days=6 if period == "week" else 0))
    night = overnight(*req.service_args, since)
    drawn = requests.listing(*req.service_args, since=since, tries=False, limit=_MAX_DRAWN)
    known = revisions.listing(*req.service_args, None, MAX_PAGE_SIZE)["items"]
    if not known and not requests.listing(*req.service_args, limit=1)["items"]:
        return req.page("welcome.html")
    axis = charts.Axis(since, now)
    troubled = [problem["run"] for problem in night["problems"]]
    everything = {run["id"]: run for run in [*drawn["items"], *troubled, *night["held"]]}
    rows = _timeline_rows(axis, known, list(everything.values()))
    # Excerpts need the file store, which may be what is failing.
    excerpted = [] if night["faults"] else night["results"][:_MAX_EXCERPTS]
    return req.page(
        "overnight.html",
        period=period,
        night=night,
        gates=gates.waiting(*req.service_args, None, _MAX_GATES),
        paused=[run for run in night["held"] if run["status"] == "paused"],
        excerpts=[_excerpt(req, result["run"]) for result in excerpted],
        axis=axis,
        rows=rows[:_MAX_ROWS],
        partial=drawn["next"] is not None or len(rows) > _MAX_ROWS,
    )


def _timeline_rows(
    axis: charts.Axis, known: list[TaskView], found: list[Record]
) -> list[TimelineRow]:
    """One row for each task, in the order of their first runs."""
    views = {task["name"]: task for task in known}
    by_task: dict[str, list[Record]] = defaultdict(list)
    for run in sorted(found, key=time_of):
        by_task[ONE_OFF_RUNS if run["task"].startswith(ONE_OFF_PREFIX) else run["task"]].append(run)
    return [
        TimelineRow(views.get(name), name, len(by_task[name]), charts.marks(axis, by_task[name]))
        for name in dict.fromkeys([*by_task, *views])
    ]


def _excerpt(req: RequestContext, run: Record) -> Reading | None:
    """The start of its main result, or else the end of its output."""
    with suppress(MidwatchError):
        for result in results_of(req, run, EXCERPT):
            return result.reading
        pieces = output.window(logs.read(*req.service_args, run["id"], -EXCERPT.size))["pieces"]
        if lines := "".join(piece["text"] for piece in pieces).strip().splitlines():
            return Reading(
                "text", Markup("<pre>%s</pre>") % "\n".join(lines[-_EXCERPT_LINES:]), False
            )
    return None
